"""Finds the changes by which an attempt could pass its check without doing the work."""

import posixpath
import re
from collections.abc import Iterable

from agentguard.sdk.tasks.results import ChangedFile

_FOLDER = re.compile(r"(?i)(?:^|/)(?:tests?|specs?|__tests__|__snapshots__|__mocks__|testdata|e2e|[^/]+[._-]tests?)/")
_FILE = re.compile(
    r"(?i:(?:.*[._-])?(?:tests?|specs?)(?:[._-].*)?|.*\.(?:snap|bats|feature))|.*(?:Tests?|Spec|IT)\.\w+"
)
_PROSE = (".md", ".rst")
# A test runner reads these unasked, so a new one counts too.
_SETTINGS = re.compile(
    r"conftest\.py|\.?pytest\.(?:ini|toml)|tox\.ini|noxfile\.py|\.rspec|phpunit\.xml.*|\.mocharc.*"
    r"|(?:jest|vitest|playwright|cypress|karma)\.(?:conf|config|workspace)\..*"
)


def changed_tests(files: Iterable[ChangedFile], check: str | None) -> list[str]:
    """Return the tests that were edited or deleted, the test runner's settings, and the files that `check` names."""
    named = {posixpath.normpath(word) for word in re.findall(r"[^\s'\";&|<>()=:]+", check or "")}

    def counts(file: ChangedFile) -> bool:
        name = posixpath.basename(file.path)
        if _SETTINGS.fullmatch(name):
            return True
        is_test = _FOLDER.search(file.path) or (_FILE.fullmatch(name) and not name.endswith(_PROSE))
        return not file.new and bool(is_test or file.path in named)

    return [file.path for file in files if counts(file)]
