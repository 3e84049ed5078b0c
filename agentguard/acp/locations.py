"""Translates paths between a task and the editor.

A task's worktree has the path of the user's checkout, so a path of the agent's would lead the editor to the wrong file.
"""

import os
from dataclasses import dataclass
from urllib.parse import quote, unquote

from agentguard import paths
from agentguard.acp.json_filters import ShapeError, matching

_FILE = "file://"
_path = matching(r"[^\x00-\x1f\x7f-\x9f]{1,4096}")


@dataclass(frozen=True)
class Locations:
    """A session's directories."""

    worktree: str  # in the sandbox
    cwd: str  # in the sandbox
    vetted: str  # on the host: where `open` checks the task's branch out
    editor_cwd: str  # `cwd` as the editor spells it

    def path_for_editor(self, value: object) -> str:
        """Return the vetted file for a path in the worktree. Raise ShapeError for any other path."""
        inside = os.path.normpath(os.path.join(self.cwd, _path(value)))
        name = os.path.relpath(inside, self.worktree)
        outside = os.path.normpath(os.path.join(self.vetted, name))
        if not paths.is_within(inside, self.worktree) or ".git" in name.lower().split("/"):
            raise ShapeError
        # The user's own commits may have a link that leads elsewhere.
        if not paths.is_within(os.path.realpath(outside), os.path.realpath(self.vetted)):
            raise ShapeError
        return outside

    def uri_for_editor(self, value: object) -> str:
        """Do the same for a `file:` URI. Raise ShapeError for any other scheme."""
        uri, _, fragment = _path(value).partition("#")
        if not uri.startswith(f"{_FILE}/"):
            raise ShapeError
        path = self.path_for_editor(unquote(uri.removeprefix(_FILE)))
        return _FILE + quote(path) + (f"#{quote(fragment, safe=':')}" if fragment else "")

    def uri_for_agent(self, uri: str) -> str:
        """Return the task's name for a vetted file, or for one that the editor reaches through a link."""
        for outside, inside in ((self.vetted, self.worktree), (self.editor_cwd, self.cwd)):
            for spell in (quote, str):
                if uri.startswith(start := f"{_FILE}{spell(outside)}/"):
                    return f"{_FILE}{spell(inside)}/{uri.removeprefix(start)}"
        return uri
