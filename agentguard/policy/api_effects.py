"""Says in words what a request to GitHub's or GitLab's REST API does, for the user who is asked about it."""

import re
from urllib.parse import unquote

from agentguard.policy import requests

_GITHUB = re.compile(r"(?:/api/v3)?/repos/(?P<project>[\w.-]+/[\w.-]+)(?P<rest>/.*)?")
_GITLAB = re.compile(r"/api/v4/projects/(?P<project>(?:[\w.-]|%2F)+)(?P<rest>/.*)?")
# A method, the path below the project, and the effect, in which {0} is the path's first group.
_EFFECTS = (
    ("DELETE", "", "deletes the repository"),
    ("PATCH|PUT", "", "changes the repository's settings"),
    ("POST", "/transfer", "transfers the repository"),
    ("POST", "/forks?", "forks the repository"),
    ("POST", "/pulls", "opens a pull request"),
    ("PATCH", r"/pulls/(\d+)", "edits or closes pull request {0}"),
    ("PUT", r"/pulls/(\d+)/merge", "merges pull request {0}"),
    ("POST", r"/pulls/(\d+)/reviews", "reviews pull request {0}, which may approve it"),
    ("POST", r"/pulls/(\d+)/comments", "comments on pull request {0}"),
    ("POST", "/merge_requests", "opens a merge request"),
    ("PUT", r"/merge_requests/(\d+)", "edits or closes merge request {0}"),
    ("PUT", r"/merge_requests/(\d+)/merge", "merges merge request {0}"),
    ("POST", r"/merge_requests/(\d+)/approve", "approves merge request {0}"),
    ("POST", r"/(?:merge_requests|issues)/(\d+)/notes", "comments on number {0}, where a quick action can do more"),
    ("POST", "/issues", "opens an issue"),
    ("PATCH|PUT", r"/issues/(\d+)", "edits or closes issue {0}"),
    ("POST", r"/issues/(\d+)/comments", "comments on issue or pull request {0}"),
    ("POST", "/merges", "merges one branch into another"),
    ("PUT|POST|DELETE", "/(?:contents|repository/files)/.+", "commits a change to a file, which the gate does not see"),
    ("POST", "/repository/commits", "makes a commit, which the gate does not see"),
    ("POST", "/git/refs|/repository/(?:branches|tags)", "creates a branch or a tag"),
    ("PATCH", "/git/refs/.+", "moves a branch or a tag, perhaps by force"),
    ("DELETE", "/(?:git/refs|repository/branches|repository/tags)/.+", "deletes a branch or a tag"),
    ("POST", "/releases", "creates a release"),
    ("DELETE", "/releases/[^/]+", "deletes a release"),
    ("POST", r"/dispatches|/pipeline|/actions/(?:workflows/[^/]+/dispatches|runs/\d+/rerun)", "starts CI"),
    ("PUT|POST|DELETE", "/(?:actions/secrets|actions/variables|variables)(?:/.+)?", "changes a variable of CI"),
    ("PUT|POST", "/(?:collaborators|members|keys|deploy_keys)(?:/.+)?", "gives somebody access"),
    ("POST", "/hooks", "adds a webhook"),
)


def describe(request: requests.RequestFacts) -> str:
    """Return a sentence on the request's effect. One that a server could read in two ways is not described."""
    path = request.path
    is_plain = len(request.methods) == 1 and requests.normalised(path) == path
    if is_plain and (found := _GITHUB.fullmatch(path) or _GITLAB.fullmatch(path)):
        rest, project = found["rest"] or "", unquote(found["project"])
        is_clear = requests.loosest(rest) == (rest.lower() or "/") and ".." not in project.split("/")
        for methods, pattern, effect in _EFFECTS if is_clear else ():
            if request.methods[0] in methods.split("|") and (match := re.fullmatch(pattern, rest)):
                return f"In {project}, going by its path, it {effect.format(*match.groups())}."
    return "The request may change something there."
