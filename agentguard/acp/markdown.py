"""Prepares an agent's text for an editor that renders it as Markdown.

An editor would fetch an image from the host, past the task's proxy, so a space breaks its markup.
"""

import re
from urllib.parse import quote

from agentguard.acp.locations import Locations
from agentguard.terminal import ansi

_IMAGES = ("![", "<img", "<image")
_IMAGE = re.compile("|".join(map(re.escape, _IMAGES)), re.IGNORECASE)
_IMAGE_STARTS = re.compile(r"(?:!|<(?:i|im|ima|imag)?)+\Z", re.IGNORECASE)
_MAX_HELD = 32
_COLOUR = re.compile(ansi.COLOUR.pattern.decode())
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Spell out control characters, and break the markup of images."""
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _COLOUR.sub("", text))
    return _IMAGE.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)


def code_block(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"


class MarkdownFilter:
    """Makes text inert, and leads its links into the worktree to the vetted files, however it is cut into chunks."""

    def __init__(self, locations: Locations) -> None:
        self._links = {
            f"]({start}{spell(locations.worktree)}/": f"]({start}{quote(locations.vetted)}/"
            for start in ("", "<", "file://", "<file://")
            for spell in (quote, str)
        }
        self._link = re.compile("|".join(map(re.escape, self._links)))
        self._starts = {whole[:end].lower() for whole in (*_IMAGES, *self._links) for end in range(1, len(whole))}
        self._longest = max(map(len, self._starts))
        self._held = ""

    def whole(self, text: str) -> str:
        return self._link.sub(lambda found: self._links[found[0]], inert(text))

    def feed(self, chunk: str) -> str:
        """Return what can be shown so far. An end that the next chunk could make an image or a link of is held back."""
        text = self.whole(self._held + chunk)
        ends = (text[-size:] for size in range(min(len(text), self._longest), 0, -1))
        cut = len(text) - len(next((end for end in ends if end.lower() in self._starts), ""))
        # The editor may join this chunk to any later one, so it must not end in a part of an image's markup either.
        if more := _IMAGE_STARTS.search(text, max(0, cut - _MAX_HELD), cut):
            cut = more.start()
        shown, self._held = text[:cut], text[cut:]
        return f"{shown} " if _IMAGE_STARTS.search(shown[-_MAX_HELD:]) else shown

    def flush(self) -> str:
        """Return what was held back, with a space, so that no later text can complete it."""
        held, self._held = self._held, ""
        return held and f"{held} "
