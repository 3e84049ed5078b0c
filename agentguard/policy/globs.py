"""Patterns for the paths of URLs, repositories and refs: `*` stays within one name, `**` is any number of names."""

from fnmatch import fnmatchcase


def check(pattern: str) -> None:
    if any("**" in name and name != "**" for name in pattern.split("/")):
        raise ValueError("let ** stand alone between slashes, as in /repos/**")


def fits(pattern: str, text: str) -> bool:
    """Match a text against a pattern whose only wildcard is `*`, which here matches slashes too."""
    return fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


def matches(pattern: str, path: str) -> bool:
    """Match a path against a pattern, name by name, with no backtracking whatever the path is."""
    names = path.split("/")
    reached = {0}  # how many names the pattern so far can account for
    for part in pattern.split("/"):
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {index + 1 for index in reached if index < len(names) and fits(part, names[index])}
        if not reached:
            return False
    return len(names) in reached
