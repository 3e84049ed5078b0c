"""`run` without options, the commonest line, read without argparse and the modules that it imports."""

from __future__ import annotations

from types import SimpleNamespace

_UNSET = "name profile backend start memory pids cpus disk timeout record replay"


def parse(words: list[str]) -> SimpleNamespace | None:
    """What the parser would give; None for any other line."""
    if words[:1] != ["run"] or len(words) < 2 or (words[1].startswith("-") and words[1] != "--"):
        return None
    return SimpleNamespace(
        handler="run:run",
        command=words[1:],
        detach_key="ctrl-]",
        **dict.fromkeys(_UNSET.split()),
        **dict.fromkeys(("dirty", "detach", "rm"), False),
        **{name: [] for name in ("allow", "preset", "publish")},
    )
