"""Measure agentguard and its peers in turn, and print medians and ratios.

    python bench/run.py [PART...]
    python bench/run.py project REPOSITORY TEST-COMMAND

Every program is taken from PATH, and a peer that is not there is left out. The peers are srt (npm:
@anthropic-ai/sandbox-runtime, which needs bubblewrap, socat and ripgrep), codex (npm: @openai/codex),
sandlock (PyPI) and bubblewrap.
"""

import shutil
import sys

import agent
import kept_tasks
import large
import many
import neighbours
import network
import project
import start
import work
from rig import fresh_rig

PARTS = {
    "start": start.small,
    "claude": agent.turn,
    "large": start.large,
    "carried": start.carried,
    "agent-setup": start.agent_setup,
    "toolchains": start.toolchains,
    "five": large.five_tasks,
    "end": large.end,
    "work": work.build,
    "execs": work.process_starts,
    "kept": kept_tasks.commands,
    "network": network.transfers,
    "echo": neighbours.echo,
    "floods": neighbours.floods,
    "many": many.at_once,
    "growth": many.growth,
    "agents": many.agents,
}


def main() -> int:
    parts, names = dict(PARTS), sys.argv[1:]
    if len(names) == 3 and names[0] == "project":
        parts["project"], names = lambda rig: project.first_test(rig, *sys.argv[2:]), names[:1]
    if not set(names) <= parts.keys() or not shutil.which("agentguard"):
        print(f"agentguard must be on PATH, and the parts are: {', '.join(PARTS)}", file=sys.stderr)
        return 1
    for name in names or PARTS:
        with fresh_rig() as rig:
            for row in parts[name](rig):
                print(row, flush=True)
        print()
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
