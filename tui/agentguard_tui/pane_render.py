"""Renders the content of a task's panes as lines."""

import functools
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich.style import Style
from rich.text import Text

from agentguard.client import cost, formatting
from agentguard.client.formatting import folded
from agentguard.terminal import ansi
from agentguard.util import wording
from agentguard_tui.diff import KIND_STYLES, FileDiff
from agentguard_tui.formatting import (
    LIVE,
    Record,
    age,
    changes,
    clock,
    count,
    fitted,
    plain,
    short,
    size,
    sparkline,
    verdict_style,
    wrapped,
)
from agentguard_tui.review import Review
from agentguard_tui.state import TaskStates

_KEPT_LINES, _MAX_LINE = 1000, 1000  # of a check's output
_GRAPH_WIDTH = 30
_LABELS = {"alert": "bold red", "error": "bold red", "held": "bold yellow", "flagged": "magenta", "refused": "red"}


def labelled(rows: Iterable[tuple[Text, Text]], width: int) -> list[Text]:
    """Lay out pairs of a label and a text in two columns."""
    rows = list(rows)
    room = min(max((label.cell_len for label, _ in rows), default=0), width // 3)
    lines: list[Text] = []
    for label, text in rows:
        if apart := label.cell_len > room:
            lines += wrapped(label, width)
        lines += wrapped(text, width, fitted(Text() if apart else label, room).append("  "))
    return lines


@functools.lru_cache(1024)
def _style(sequence: str) -> Style | str:
    spans = Text.from_ansi(f"{sequence}x").spans
    return spans[0].style if spans else ""


def screen(lines: list[list[tuple[str, str]]]) -> list[Text]:
    return [
        Text.assemble(*((plain(text.replace("\xa0", " ")).plain, _style(style)) for text, style in line))
        for line in lines
    ]


def without_gaps(lines: list[Text], rows: int) -> list[Text]:
    """Drop blank lines, from the longest gaps first, until a screen fits. An agent leaves its middle empty."""
    depths, depth = [], 0
    for index, line in enumerate(lines):
        depth = 0 if line.plain.strip() else depth + 1
        depths += [(depth, index)] if depth else []
    dropped = {index for _, index in sorted(depths, reverse=True)[: max(0, len(lines) - rows)]}
    return [line for index, line in enumerate(lines) if index not in dropped]


def network(activity: Record) -> Text:
    allowed = activity["action"] == "allow"
    return Text.assemble(
        (clock(activity["time"]), "dim"),
        ("  allowed  ", "green") if allowed else ("  refused  ", "bold red"),
        plain(activity["request"] or f"{activity['host']}:{activity['port']}"),
        plain(f"  {activity['reason']}", "dim"),
    )


def changing(changes: Iterable[Record], width: int) -> list[Text]:
    """Render a running task's file changes: protected paths on top, and the newest first."""
    lines: list[Text] = []
    for one in sorted(changes, key=lambda one: bool(one["protected"]))[::-1]:
        lead = Text.assemble((clock(one["time"]), "dim"), (f"  {one['kind']:7}  ", KIND_STYLES.get(one["kind"], "")))
        if why := one["protected"]:
            path = Text.assemble(plain(one["path"], "bold yellow"), "  ", (" PROTECTED ", "reverse yellow"))
            lines += wrapped(path + plain(f" {why}", "dim"), width, lead)
        else:
            lines.append(lead + plain(one["path"]))
    return lines


def changed(files: list[FileDiff], marks: Mapping[str, Text], width: int) -> list[Text]:
    """Render the list of a diff's files, with the gate's marks."""
    lines: list[Text] = []
    for file in files:
        lead, text = plain(f"{file.kind:7}  ", KIND_STYLES[file.kind]), plain(file.path) + file.tally
        mark = marks.get(file.path)
        lines += wrapped(Text.assemble(text, "  ", mark), width, lead) if mark else [lead + text]
    return lines


def check(review: Review, task: Record, width: int) -> list[Text]:
    """Render the end of a check's output, and under it the result."""
    output = ansi.SEQUENCE.sub(b"", bytes(review.output)).decode(errors="replace").replace("\r\n", "\n").rstrip()
    lines = [plain(line.rpartition("\r")[2].expandtabs()[:_MAX_LINE]) for line in output.split("\n")[-_KEPT_LINES:]]
    last, outcome = task.get("check"), review.outcome
    if review.checking:
        result = plain("Checking the merged tree, in a fresh sandbox…", "cyan")
    elif outcome and (not last or [outcome[key] for key in last] == [*last.values()]):
        result = plain(outcome["summary"], "bold green" if outcome["passed"] else "bold red")
        result.append(" Its branch has moved since." * (outcome["commit"] != task["tip"]), "dim")
    elif last:
        output, when = "", "" if last["commit"] == task["tip"] else ", before its branch moved"
        result = plain(f"`{last['command']}` {'passed' if last['passed'] else 'failed'}{when}.", verdict_style(task))
        result.append(" C runs the check again, with its output here.", "dim")
    else:
        result = plain("No check yet. C runs the project's check on the merged tree, in a fresh sandbox.", "dim")
    return [*([*lines, Text()] if output else []), *wrapped(result, width)]


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key} = {_value(one)}" for key, one in value.items() if one)
    if isinstance(value, list):
        return ", ".join(map(_value, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _settings(section: Record) -> Iterator[tuple[Text, Text]]:
    for key, value in section.items():
        if value is None or value in ([], {}, ""):
            continue
        apart = value if isinstance(value, list) and isinstance(value[0], dict) else [value]
        for number, one in enumerate(apart):
            yield plain("" if number else f"  {key}", "dim"), plain(_value(one))


def policy(task: Record, found: Record, width: int) -> list[Text]:
    """Render a task's policy, even sections that a later daemon adds. Variables are shown by name only."""
    idle = {"agent", "jail", "gvisor", "microvm", "container"} - {task["backend"]}
    sections = {name: value for name, value in found["policy"].items() if isinstance(value, dict) and name not in idle}
    sections["env"] = {key: list(names) for key, names in sections.pop("env", {}).items()}
    rest = {key: value for key, value in found["policy"].items() if not isinstance(value, dict) and key != "version"}
    top = {"sandbox": {"profile": task["profile"], **rest, "enforced": task["enforced"]}, "network": {}}
    rows: list[tuple[Text, Text]] = []
    for name, section in (top | sections).items():
        if settings := list(_settings(section)):
            rows += [(plain(name, "bold blue"), Text()), *settings]
    reasons: dict[str, list[str]] = {}
    for pattern, reason in found["protected"]:
        reasons.setdefault(reason, []).append(pattern)
    lines = [*labelled(rows, width), plain("held at the gate", "bold blue")]
    for reason, patterns in reasons.items():
        lines += wrapped(plain(f"{reason}: ", "dim") + plain(", ".join(patterns)), width, Text("  - ", "dim"))
    return lines


def alert(one: Record) -> str:
    times = f" ({one['count']} times)" if one["count"] > 1 else ""
    if one["kind"] in ("limit", "audit") and one["detail"]:  # it says all that the subject does
        return f"{one['kind']}: {one['detail']}{times}"
    return f"{one['kind']}: {one['subject']}{times}" + (f": {one['detail']}" if one["detail"] else "")


def _refusal(one: Record) -> str:
    fix = f"; to allow it, {one['fix']}" if one["fix"] else ""
    return f"{wording.refused(one)} ({count(one['count'], 'time')}): {one['reason']}{fix}"


def refusals(task: Record) -> list[str]:
    return list(map(_refusal, task["refused"]))


def _quoted(text: str | None) -> list[str]:
    """Return an agent's lines behind a bar, so that none can pass for ours."""
    return [f"│ {line}" for line in text.split("\n")] if text else []


def _graphs(states: TaskStates, task: Record) -> dict[str, list[str]]:
    if not (usage := states.usage.get(task["name"])) or not usage.cpu:
        return {}
    memory = sparkline(usage.memory, _GRAPH_WIDTH, max(256e6, 1.5 * max(usage.memory))).lstrip()
    return {
        "CPU": [f"{usage.cpu[-1]:<5.0%}{sparkline(usage.cpu, _GRAPH_WIDTH, 1).lstrip()}"],
        "memory": [f"{size(usage.memory[-1]):5}{memory}"],
    }


def info(states: TaskStates, task: Record, width: int) -> list[Text]:
    sent, received = states.traffic(task)
    last = states.sample(task)
    using = "cpu" in last and (
        f"{last['cpu']:.0f}s of CPU so far, {size(last['memory'])} of memory, threads: {last['processes']}"
    )
    peak = task.get("used", {}) if task["state"] not in LIVE else {}
    used = peak.get("memory") and f"{peak['cpu_seconds']:.0f}s of CPU, {size(peak['memory'])} of memory at most"
    groups = {
        "alert": [f"{clock(one['time'])} {alert(one)}" for one in reversed(task.get("alerts", []))],
        "error": [task["error"]],
        "held": folded(task["held_reasons"]),
        "flagged": folded(task["flagged"]),
        "not exported": task["left"],
        "title": [task.get("title")],
        "state": [states.status_text(task).plain],
        "question": _quoted(task.get("question")),
        "last message": _quoted(task.get("last_message")),
        "check": [task.get("check") and f"{formatting.verdict(task)}: {task['check']['command']}"],
        "conflicts": [f"with {other}: {', '.join(paths)}" for other, paths in task.get("conflicts", {}).items()],
        "pull request": [task.get("pull_request")],
        "cost": [cost.line(task)],
        "model": list(map(cost.of_model, task.get("models", ()))),
        "command": [shlex.join(task["command"])[:2000]],
        "started": [f"{age(task['created'])} ago"],
        "repository": [short(task["repository"])],
        "base": [(task["base"] or "no commit yet")[:13]],
        "forked from": [task.get("forked_from")],
        "recorded to": [task.get("recorded_to")],
        "replayed from": [task.get("replayed_from")],
        "branch": [task["branch"] and f"{task['branch']}: {changes(task)}" + ", merged" * bool(task.get("merged"))],
        "sandbox": [f"{task['backend']}, profile {task['profile']}: {', '.join(task['enforced'])}"],
        "using": [using],
        **_graphs(states, task),
        "used": [used],
        "traffic": [f"{size(sent)} sent, {size(received)} received"],
        "port": [f"{one['port']} is at localhost:{one['host_port']}" for one in task["published"]],
        "refused": refusals(task),
        "notice": task["notices"],
        "left out": list(map(wording.left_out, task.get("left_out", ()))),
    }
    rows = []
    for label, items in groups.items():
        shown = [*items[:100], f"and {len(items) - 100} more"] if len(items) > 100 else items
        labels = [label, *[""] * len(shown)] if label in ("question", "last message") else [label] * len(shown)
        style = _LABELS.get(label, "dim")
        rows += [(plain(one, style), plain(item)) for one, item in zip(labels, shown, strict=False) if item]
    return labelled(rows, width)
