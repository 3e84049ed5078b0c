"""The texts of the help dialog and of the welcome screen."""

import itertools

from rich.text import Text

from agentguard_tui import formatting, pane_render
from agentguard_tui.actions import ACTIONS

_LEAST_COLUMN = 60
_LANDING = ("check", "merge", "rebase", "pr", "fix", "release", "edit", "pick", "plan")
_KEYS = {
    "Tasks": {
        "s": "Start a task",
        "space": "Go to the next task that needs you",
        **{action.key: action.help for name, action in ACTIONS.items() if name not in _LANDING},
        "/": "Filter by name, title, agent, state, held or conflicts",
    },
    "Landing work": {ACTIONS[name].key: ACTIONS[name].help for name in _LANDING},
    "In the diff": {
        "c": "Show the cursor; comment on its line, or change the comment",
        "v": "Select lines, to comment on all of them",
        "[  ]": "The previous and the next file",
    },
    "Questions": {
        "y  t  !": "Allow: once, for this task, or always (in your config)",
        "n": "Deny",
        "i": "The inbox: all questions, and held files",
        "": "The keys light up once a question has been in sight, and the keyboard still, for a moment.",
    },
    "Moving about": {
        "↑ ↓  j k": "Choose a task, or scroll a pane; g and G go to the ends",
        "1-8  ← →": "Screen, network, files, diff, policy, info, timeline, check",
        "tab": "From the tasks to the pane, and back",
        "z": "Give the pane the whole window",
    },
    "In the timeline": {
        ",  .": "Choose an older or a newer checkpoint. The worktree is at ●, and ◆ is kept longest",
        "c  f": "Take one now; start a new task from the chosen one",
        "w  u": "Rewind to the chosen one; undo that",
    },
    "This program": {
        ":  ctrl+p": "Find a command or a task",
        "ctrl+t": "Light or dark",
        "ctrl+r": "Read the pane again; start the daemon if it is down",
        "q": "Quit. Tasks go on",
    },
    "In the table": {
        "▲": "The task has alerts: see its info",
        "HELD": "Changes to protected paths, which stay off its branch until you release them",
        "(passed)": "The check was of an earlier commit",
        "CONFLICTS": "Red with the branch that it began on, yellow with another task",
    },
}


def _column(groups: list[str], width: int) -> list[Text]:
    rows = []
    for group in groups:
        rows += [(Text(), Text()), (formatting.plain(group, "bold blue"), Text())]
        rows += [(formatting.plain(f"  {key}", "bold"), Text(meaning)) for key, meaning in _KEYS[group].items()]
    return pane_render.labelled(rows[1:], width)


def help_lines(width: int) -> list[Text]:
    """List the keys, in two columns if there is room."""
    groups, half = list(_KEYS), width // 2
    if half < _LEAST_COLUMN:
        return _column(groups, width)
    left, right = _column(groups[:4], half - 2), _column(groups[4:], half)
    pairs = itertools.zip_longest(left, right, fillvalue=Text())
    return [Text.assemble(formatting.fitted(one, half), other) for one, other in pairs]


WELCOME = """[b]No tasks yet[/b]

A task is an agent at work in a sandbox, on its own copy of a
git repository. You get a branch to review.

Press [b reverse] s [/] to start one here. Or, in any repository:

  [$text-accent]agentguard run claude[/]
  [$text-accent]agentguard run -d codex exec "fix the tests"[/]

Then leave this open. It shows who needs you, and lets you
answer, review, check and merge without leaving it.

[b reverse] ? [/] lists the keys."""
