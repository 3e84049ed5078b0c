"""Measure agentguard and its peers in turn, and print medians and ratios.

    python bench/run.py [PART...]

Every program is taken from PATH, and a peer that is not there is left out. The peers are srt (npm:
@anthropic-ai/sandbox-runtime, which needs bubblewrap, socat and ripgrep), codex (npm: @openai/codex),
sandlock (PyPI) and bubblewrap.
"""

import shutil
import sys

import agent
import many
import neighbours
import network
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
    "work": work.jobs,
    "network": network.transfers,
    "echo": neighbours.echo,
    "floods": neighbours.floods,
    "many": many.at_once,
    "growth": many.growth,
    "agents": many.agents,
}


def main() -> int:
    if not set(sys.argv[1:]) <= PARTS.keys() or not shutil.which("agentguard"):
        print(f"agentguard must be on PATH, and the parts are: {', '.join(PARTS)}", file=sys.stderr)
        return 1
    for name in sys.argv[1:] or PARTS:
        with fresh_rig() as rig:
            for row in PARTS[name](rig):
                print(row, flush=True)
        print()
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
