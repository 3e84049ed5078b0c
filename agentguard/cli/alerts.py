"""`alerts`."""

import argparse
import json
from typing import Any

from agentguard.cli import report, say
from agentguard.client import connection


def _row(alert: dict[str, Any]) -> tuple[str, ...]:
    return say.clock(alert["time"]), alert["task"], alert["kind"], report.alert(alert)


def alerts(args: argparse.Namespace) -> int:
    if args.follow:
        for _, line in connection.data_frames(connection.begin("follow-alerts", name=args.task)):
            say.out(line.decode() if args.json else "  ".join(_row(json.loads(line))))
    elif args.json:
        say.as_json(connection.ask("alerts", name=args.task))
    elif found := connection.ask("alerts", name=args.task):
        say.out(*say.table(list(map(_row, found))))
    else:
        say.note("No alerts.")
    return 0
