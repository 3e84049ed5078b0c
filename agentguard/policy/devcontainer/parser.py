"""Parses and validates a `devcontainer.json`, with errors that name the line and the fix."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

from agentguard.errors import AgentGuardError
from agentguard.policy import image_reference, layer, values
from agentguard.policy.devcontainer import properties
from agentguard.policy.devcontainer.settings import COMMANDS, Devcontainer, Expander, host_references
from agentguard.protocol.left_out import LeftOut
from agentguard.util import jsonc

MAX_BYTES = 256 * 1024
_MAX_ENTRIES = 500  # of one object of variables or commands

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_HOST = "it asks for your own {}, which no repository may read"


def parse(
    file: str, content: bytes, digest: str, skip: Collection[str], is_users: Callable[[str], bool]
) -> tuple[Devcontainer, list[LeftOut]]:
    """Return what a task gets of a file, and what it does not. Raise AgentGuardError if the file is not valid.

    The properties in `skip`, and the variables that the user sets too, are passed over without a word.
    """
    text = _decode(file, content)
    document = {name: value for name, value in _document(file, text).items() if name not in skip and value is not None}
    reader = _Reader(file, text, document)
    settings = Devcontainer(
        file=file,
        digest=digest,
        image=reader.image(),
        container_env={name: value or "" for name, value in reader.variables("containerEnv", is_users).items()},
        remote_env=reader.variables("remoteEnv", is_users),
        commands={name: lines for name in COMMANDS if (lines := reader.commands(name))},
    )
    return settings, [*properties.skipped(document, file), *reader.left_out]


def _decode(file: str, content: bytes) -> str:
    if len(content) > MAX_BYTES:
        raise AgentGuardError(f"{file} is larger than {MAX_BYTES} bytes.", "Check that it is the right file.")
    try:
        return re.sub(r"\r\n?", "\n", content.decode(layer.encoding_of(content)))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise AgentGuardError(f"{file}: line {line} is not UTF-8.", "Save the file as UTF-8.") from None


def _document(file: str, text: str) -> dict[str, Any]:
    try:
        document = jsonc.loads(text)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 1]
        cause = error.msg.removesuffix(" at") + (f", found {found!a}" if found else ", but the file ends")
        raise AgentGuardError(
            f"{file}: line {error.lineno}, column {error.colno} is not valid JSON: {cause}.", "Correct that line."
        ) from None
    except (ValueError, RecursionError):
        raise AgentGuardError(f"{file} is nested too deeply, or has an endless number.", "Correct it.") from None
    if not isinstance(document, dict):
        raise AgentGuardError(f"{file} is not a JSON object.", 'Write it as in {"image": "debian:12"}.')
    return document


class _Reader:
    """Reads the honoured properties of one document, and collects what it leaves out of them."""

    def __init__(self, file: str, text: str, document: dict[str, Any]) -> None:
        self._file, self._text, self._document = file, text, document
        self.left_out: list[LeftOut] = []

    def _fail(self, keys: tuple[str, ...], problem: str, fix: str) -> NoReturn:
        line = jsonc.line_of(self._text, keys)
        raise AgentGuardError(f"{self._file}: line {line}: {properties.shown('.'.join(keys))} {problem}.", fix)

    def _is_usable(self, keys: tuple[str, ...], texts: Iterable[str], fix: str) -> bool:
        """Check a value's texts. One that needs a variable of the host's is left out, unless it has a default."""
        if _NOT_TEXT.search(joined := "\n$".join(texts)):
            self._fail(keys, "has a NUL character, or half of a surrogate pair", "Take it out.")
        if wanted := host_references(joined):
            why = _HOST.format(properties.listed(list(wanted))) + ", so its default is used" * all(wanted.values())
            self.left_out.append(LeftOut(f"{properties.shown(' '.join(keys))} of {self._file}", why, fix))
        return all(wanted.values())

    def _entries(self, name: str, table: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        if len(table) > _MAX_ENTRIES:
            self._fail((name,), f"has more than {_MAX_ENTRIES} entries", "Move some into a script.")
        return table.items()

    def image(self) -> str | None:
        if not isinstance(image := self._document.get("image", ""), str):
            self._fail(("image",), "is not a string", 'Write it as in "debian:12".')
        if not self._is_usable(("image",), [image], "--image IMAGE"):
            return None
        try:
            image_reference.check(image := Expander("", {}).expand(image).strip())
        except (ValueError, OverflowError) as error:
            advice = str(error) or "shorten it"
            self._fail(("image",), "is not an image's reference", f"{advice[:1].upper()}{advice[1:]}.")
        return image or None

    def variables(self, name: str, is_users: Callable[[str], bool]) -> dict[str, str | None]:
        if not isinstance(table := self._document.get(name, {}), dict):
            self._fail((name,), "is not an object", 'Write it as in {"NAME": "value"}.')
        found: dict[str, str | None] = {}
        for variable, value in self._entries(name, table):
            if isinstance(value, dict | list):
                self._fail((name, variable), "is not a string", "Put its value in quotes.")
            if isinstance(value, float):  # 3.10 would become 3.1
                self._fail((name, variable), "is a fraction, whose digits would change", "Put its value in quotes.")
            try:
                values.variable(variable)
            except ValueError as error:
                self.left_out.append(LeftOut(f"{name} {variable[:60]!a} of {self._file}", str(error), "rename it"))
                continue
            text = value if value is None or isinstance(value, str) else json.dumps(value)
            fix = f"-e {properties.shown(variable)}" + ("" if text == f"${{localEnv:{variable}}}" else "=VALUE")
            if not is_users(variable) and self._is_usable((name, variable), [text or ""], fix):
                found[variable] = text
        return found

    def commands(self, name: str) -> list[list[str]]:
        value = self._document.get(name)
        if isinstance(value, dict):
            lines = [self._command((name, key), one) for key, one in self._entries(name, value)]
        else:
            lines = [self._command((name,), value)]
        return [line for line in lines if line]

    def _command(self, keys: tuple[str, ...], value: object) -> list[str]:
        if value is None or isinstance(value, str):
            value = ["/bin/sh", "-c", value] if value and value.strip() else []
        if not isinstance(value, list) or not all(isinstance(word, str) for word in value):
            self._fail(keys, "is not a command", 'Write a string, or a list of strings as in ["npm", "ci"].')
        fix = "pass it with -e NAME, and write ${containerEnv:NAME}"
        return value if self._is_usable(keys, value, fix) else []
