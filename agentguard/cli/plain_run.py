"""A fast path that parses `run` without options, the commonest command line, without importing argparse."""

from __future__ import annotations

from types import SimpleNamespace

_UNSET = "name title profile backend image start memory pids cpus disk timeout record replay budget group group_budget"


def parse(words: list[str]) -> SimpleNamespace | None:
    """Return what the full parser would for a `run` without options, and None for any other command line."""
    if words[:1] != ["run"] or len(words) < 2 or (words[1].startswith("-") and words[1] != "--"):
        return None
    return SimpleNamespace(
        handler="run:run",
        command=words[1:],
        detach_key="ctrl-]",
        **dict.fromkeys(_UNSET.split()),
        **dict.fromkeys(("dirty", "gpu", "docker", "detach", "rm"), False),
        **{name: [] for name in ("allow", "preset", "publish", "env", "read", "carry")},
    )
