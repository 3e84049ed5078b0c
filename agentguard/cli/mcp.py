"""The `mcp` command: checks that the extra is installed, and starts the server with the user's sandbox flags."""

from __future__ import annotations

from agentguard.errors import AgentGuardError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

    from agentguard.sdk.options import Options


def mcp(args: Namespace) -> int:
    try:
        from agentguard.cli import mcp_server
    except ImportError as error:
        raise AgentGuardError(
            f"the MCP server needs release 2 of the mcp package: {error}.",
            "Install agentguard with its extra: pipx install --force '.[mcp]'",
        ) from None
    options: Options = {
        "profile": args.profile,
        "backend": args.backend,
        "image": args.image,
        "gpu": args.gpu or None,
        "docker": args.docker or None,
        "allow": args.allow,
        "memory": args.memory,
        "pids": args.pids,
        "cpus": args.cpus,
        "disk": args.disk,
        "python": args.python,
        "node": args.node,
    }
    mcp_server.serve(args.repo, options)
    return 0
