"""Finds the changes by which an attempt could pass its check without doing the work."""

import itertools
import posixpath
import re
from collections.abc import Iterable

from agentguard.sdk.tasks.results import ChangedFile

_FOLDER = re.compile(r"(?i)(?:^|/)(?:tests?|specs?|__tests__|__snapshots__|__mocks__|testdata|e2e|[^/]+[._-]tests?)/")
_FILE = re.compile(
    r"(?i:(?:.*[._-])?(?:tests?|specs?)(?:[._-].*)?|.*\.(?:snap|bats|feature))|.*(?:Tests?|Spec|IT)\.\w+"
)
_OPTION = re.compile(r"-|\w+=")  # or an assignment
_PROSE = (".md", ".rst")
# A test runner reads these unasked, so a new one counts too.
_SETTINGS = re.compile(
    r"conftest\.py|\.?pytest\.(?:ini|toml)|tox\.ini|noxfile\.py|\.rspec|phpunit\.xml.*|\.mocharc.*"
    r"|(?:jest|vitest|playwright|cypress|karma)\.(?:conf|config|workspace)\..*"
)
_CHECK_SCRIPT = re.compile(r"(?i)(?:^|[/_-])(?:check|verify|validate|lint|ci)(?:$|[/._-])")
_SHELLS = ("sh", "bash", "dash", "zsh", "source", ".")
_READ_BY = {"make": ("Makefile", "makefile", "GNUmakefile"), "just": ("justfile", "Justfile")}


def _run_by(check: str) -> set[str]:
    """Return the scripts that a check's line runs. Any other file that it names is likely what is being tested."""
    found: set[str] = set()
    for command in re.split(r"[;&|()\n]+", check):
        words = [posixpath.normpath(word) for word in re.findall(r"[^\s'\"<>]+", command) if not _OPTION.match(word)]
        found.update(word for before, word in itertools.pairwise(["sh", *words]) if before in _SHELLS)
        found.update(filter(_CHECK_SCRIPT.search, words), *(_READ_BY.get(word, ()) for word in words))
    return found


def changed_tests(files: Iterable[ChangedFile], check: str | None) -> list[str]:
    """Return the tests that were edited or deleted, the test runner's settings, and the scripts that `check` runs."""
    named = _run_by(check or "")

    def counts(file: ChangedFile) -> bool:
        name = posixpath.basename(file.path)
        if _SETTINGS.fullmatch(name):
            return True
        is_test = _FOLDER.search(file.path) or (_FILE.fullmatch(name) and not name.endswith(_PROSE))
        return not file.new and bool(is_test or file.path in named)

    return [file.path for file in files if counts(file)]
