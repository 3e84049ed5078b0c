"""The `alerts` command."""

import argparse
import json
from typing import Any

from agentguard.cli import output, summary
from agentguard.client import connection


def _row(alert: dict[str, Any]) -> tuple[str, ...]:
    return output.clock(alert["time"]), alert["task"], alert["kind"], summary.alert(alert)


def alerts(args: argparse.Namespace) -> int:
    if args.follow:
        for _, line in connection.data_frames(connection.begin("follow-alerts", name=args.task)):
            output.out(line.decode() if args.json else "  ".join(_row(json.loads(line))))
    elif args.json:
        output.as_json(connection.ask("alerts", name=args.task))
    elif found := connection.ask("alerts", name=args.task):
        output.out(*output.table(list(map(_row, found))))
    else:
        output.note("No alerts.")
    return 0
