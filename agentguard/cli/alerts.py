"""The `alerts` command."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from agentguard.cli import output, summary
from agentguard.client import connection, daemon_control
from agentguard.protocol import frames


def _row(alert: dict[str, Any]) -> tuple[str, ...]:
    return output.clock(alert["time"]), alert["task"], alert["kind"], summary.alert(alert)


def _follow(name: str | None) -> Iterator[bytes]:
    """Yield alerts as JSON. Each new daemon sends the past ones again, so leave out those that have not changed."""
    seen: dict[tuple[str, int], object] = {}
    for kind, payload in daemon_control.follow("follow-alerts", lambda: {"name": name}):
        if kind == frames.MESSAGE:
            connection.checked(payload)
            return
        alert = json.loads(payload)
        if seen.get(key := (alert["task"], alert["id"])) != alert:
            seen[key] = alert
            yield payload


def alerts(args: argparse.Namespace) -> int:
    if args.follow:
        for line in _follow(args.task):
            output.out(line.decode() if args.json else "  ".join(_row(json.loads(line))))
    elif args.json:
        output.as_json(connection.ask("alerts", name=args.task))
    elif found := connection.ask("alerts", name=args.task):
        output.out(*output.table(list(map(_row, found))))
    else:
        output.note("No alerts.")
    return 0
