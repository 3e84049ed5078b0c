"""Verifies an audit log's hash chain, and reports tampering."""

from collections.abc import Iterator
from typing import IO, Literal, NamedTuple

from agentguard.audit import chain
from agentguard.audit.chain import ChainHead

_MAX_FINDINGS = 50

Kind = Literal["edited", "removed", "reordered", "cut", "missing", "unknown", "newer", "torn"]


class Finding(NamedTuple):
    """One defect in a log."""

    kind: Kind  # of these, only `torn` is no sign of tampering
    detail: str


def verify(path: str, head: ChainHead | None) -> tuple[int, list[Finding]]:
    """Check a log against the `head` in the database. Return the number of whole records, and the findings."""
    try:
        with open(path, "rb") as file:
            walk = _Walk(ChainHead.of_empty(path), head)
            findings = list(walk.findings(file))
    except FileNotFoundError:
        return 0, [Finding("missing", "the file is gone")] if head and head.records else []
    if head is None:
        findings.append(Finding("unknown", "the database has no head for this file, so a cut tail would not show"))
    return walk.whole, findings[:_MAX_FINDINGS]


def _span(first: int, last: int) -> str:
    return f"record {first} is" if first == last else f"records {first} to {last} are"


class _Walk:
    def __init__(self, start: ChainHead, saved: ChainHead | None) -> None:
        self.whole = 0
        self._last = start
        self._saved = saved or start
        self._gaps: list[tuple[int, int]] = []  # numbers that were passed over, and may yet come
        self._broken: list[tuple[int, bytes]] = []  # the lines since the last whole record

    def findings(self, file: IO[bytes]) -> Iterator[Finding]:
        for place, line in enumerate(iter(lambda: file.readline(chain.MAX_LINE), b""), 1):
            if not (record := chain.read(line)):
                self._broken.append((place, line if len(self._broken) < _MAX_FINDINGS else b""))
            elif record.get("v") != chain.FORMAT:
                yield Finding("newer", f"line {place} has a format that this release cannot check")
                return
            else:
                self.whole += 1
                if self._broken and record.get("line") == chain.digest(self._broken[-1][1]):
                    yield Finding("torn", f"line {self._broken.pop()[0]} was torn by a crash")
                yield from self._take(place, record["seq"], record.get("prev"), record["hash"])
        yield from self._end()

    def _edited_lines(self) -> Iterator[Finding]:
        for place, _ in self._broken:
            yield Finding("edited", f"line {place} does not match its hash")
        self._broken = []

    def _take(self, place: int, number: int, previous: object, own: str) -> Iterator[Finding]:
        expected, broken = self._last.records + 1, len(self._broken)
        yield from self._edited_lines()
        if number < expected:
            parts = (one for a, b in self._gaps for one in ((a, min(b, number - 1)), (max(a, number + 1), b)))
            self._gaps = [(first, last) for first, last in parts if first <= last]
            yield Finding("reordered", f"record {number} is at line {place}, after record {expected - 1}")
            return
        if number > expected + broken:
            self._gaps.append((expected + broken, number - 1))
        elif number == expected and previous != self._last.hash:
            yield Finding("edited", f"record {number} does not follow from the one before it")
        if number == self._saved.records and own != self._saved.hash:
            yield Finding("edited", f"record {number} is not the one in the database: the chain was made anew")
        self._last = ChainHead(number, own, 0)

    def _end(self) -> Iterator[Finding]:
        for gap in self._gaps:
            yield Finding("removed", f"{_span(*gap)} missing")
        unfinished = self._broken.pop() if self._broken and not self._broken[-1][1].endswith(b"\n") else None
        reached = self._last.records + len(self._broken)
        yield from self._edited_lines()
        # A head is saved only once its record is whole, so a crash cannot have torn that one.
        if reached < self._saved.records:
            yield Finding("cut", f"{_span(reached + 1, self._saved.records)} missing at the end")
        elif unfinished:
            yield Finding("torn", f"line {unfinished[0]} was torn by a crash")
