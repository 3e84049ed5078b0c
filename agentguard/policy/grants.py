"""Checks a question that comes from a runner, whose grant a yes would write into a policy or the user's config."""

from typing import Any

from agentguard.policy.hosts import parse_target
from agentguard.policy.verdicts import Question


def is_as_shown(question: Question) -> bool:
    """Tell whether a runner may ask a question, and its grant allows only the one thing that it names."""
    if question.kind == "release":
        return False
    if question.grant is None:
        return True
    try:
        return len(question.grant) == 1 and "*" not in repr(question.grant) and _names(question, question.grant)
    except ValueError:
        return False


def _names(question: Question, grant: dict[str, Any]) -> bool:
    subject = question.subject
    match question.kind, question.table, grant:
        case "command", "commands", {"allow": [line]}:
            return bool(line == subject)
        case "host", "network", {"allow": [host]}:
            return bool(host == subject == str(parse_target(subject)))
        case "request", "network", {"rules": [{"host": str(host), "methods": [_, *_] as methods, "path": str(path)}]}:
            shown, _, url = subject.rpartition(" ")
            scheme, _, place = url.partition("://")
            authority, _, rest = place.partition("/")
            target = parse_target(authority, 443 if scheme == "https" else 80)
            is_same = (host, path, methods) == (str(target), f"/{rest.rstrip('/')}", shown.split(" as "))
            return is_same and len(grant["rules"][0]) == 4
        case "push", "network", {"push": [{"repository": str(repository), "refs": [_, *_] as refs}]}:
            host, _, path = repository.partition("/")
            covered = f" {', '.join(map(str, refs))} of {parse_target(host).as_allowed}/{path}"
            return question.covers.endswith(covered) and len(grant["push"][0]) == 3
    return False
