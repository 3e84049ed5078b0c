"""Matches requests against rules, under each way in which a server might read the path."""

import functools
import json
import re
from typing import NamedTuple
from urllib.parse import unquote

from agentguard.policy import globs
from agentguard.policy.hosts import Target
from agentguard.policy.schema import RequestRule

_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
_ORDINARY = re.compile(r"(?:/[A-Za-z0-9_~:@-][A-Za-z0-9._~:@-]*+)++")  # every server reads it as it is
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")


class RequestFacts(NamedTuple):
    """The parts of a request that rules look at."""

    target: Target
    tls: bool
    methods: tuple[str, ...]  # the request's own, then any that a header asks the server to take it for
    path: str
    query: str = ""
    has_body: bool = False
    is_graphql_query: bool = False

    @property
    def url(self) -> str:
        """Return the URL without the query, which may hold a secret."""
        scheme, usual = ("https", 443) if self.tls else ("http", 80)
        return f"{scheme}://{str(self.target).removesuffix(f':{usual}')}{self.path}"

    def __str__(self) -> str:
        return f"{' as '.join(self.methods)} {self.url}"


def _decoded(path: str) -> str:
    """Decode only the percent-escapes that mean the same to every server."""

    def one(escape: re.Match[str]) -> str:
        return character if _UNRESERVED.fullmatch(character := unquote(escape[0])) else escape[0].upper()

    return _ESCAPE.sub(one, path)


def normalised(path: str) -> str:
    """Decode a path's unreserved characters, and remove its dot segments and empty segments."""
    names: list[str] = []
    for name in _decoded(path).split("/"):
        if name == "..":
            del names[-1:]
        elif name not in ("", "."):
            names.append(name)
    return "/" + "/".join(names)


@functools.lru_cache(maxsize=16)  # several checks of one request ask for it
def loosest(path: str) -> str:
    """Normalize a path as the most lenient servers do.

    That is: decoded twice, in lower case, with a backslash for a slash, and without `;parameters` or what follows a
    NUL.
    """
    if _ORDINARY.fullmatch(path):
        return path.lower()
    text = unquote(unquote(path)).partition("\0")[0].replace("\\", "/")
    return normalised(re.sub(r";[^/]*", "", text)).lower()


def _as_written(path: str) -> str:
    return _decoded(path).rstrip("/") or "/"


# Servers differ, so a request is judged in each of these readings, and the strictest answer stands.
READINGS = (normalised, loosest, _as_written)


def first_matches(rules: list[RequestRule], request: RequestFacts) -> list[RequestRule | None]:
    """Return the first matching rule, or None, for each reading of the path and each method."""
    if not rules:
        return [None]
    found = []
    for reading in READINGS:
        path = reading(request.path)
        for_path = [rule for rule in rules if globs.matches(reading(rule.path), path)]
        for method in request.methods:
            fitting = (
                rule
                for rule in for_path
                if (not rule.methods or method.upper() in map(str.upper, rule.methods))
                and (request.is_graphql_query or not rule.graphql_query)
            )
            found.append(next(fitting, None))
    return found


def is_graphql_query(body: bytes) -> bool:
    """Tell whether a JSON body is read-only GraphQL. Any query that has the word `mutation` counts as a write."""
    try:
        pairs = json.loads(body, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return False
    if not isinstance(pairs, tuple) or len(fields := dict(pairs)) != len(pairs):
        return False
    query = fields.get("query")
    known = fields.keys() <= {"query", "variables", "operationName"}
    return known and isinstance(query, str) and "mutation" not in query.lower() and "\\u" not in query
