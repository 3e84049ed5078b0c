"""The texts of the help dialog and of the welcome screen."""

from rich.text import Text

from agentguard_tui import formatting, pane_render
from agentguard_tui.actions import ACTIONS

_KEYS = {
    "Tasks": {
        "s": "Start a task",
        **{action.key: action.help for action in ACTIONS.values()},
        "/": "Filter by name, repository, agent, state, held or alerts",
    },
    "Questions": {
        "y  t  !": "Allow: once, for this task, or always (in your config)",
        "n": "Deny",
        "i": "The inbox: all questions, and held files",
        "": "The keys light up once a question has been in sight, and the keyboard still, for a moment.",
    },
    "Moving about": {
        "↑ ↓  j k": "Choose a task, or scroll a pane; g and G go to the ends",
        "1-7  ← →": "Screen, network, files, diff, policy, info, timeline",
        "tab": "From the tasks to the pane, and back",
        "z": "Give the pane the whole window",
        "[  ]": "The previous and the next file of a diff",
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
        "ASKS": "Questions that it is waiting on",
    },
}


def help_sheet(width: int) -> list[Text]:
    rows = []
    for group, keys in _KEYS.items():
        rows += [(Text(), Text()), (formatting.plain(group, "bold blue"), Text())]
        rows += [(formatting.plain(f"  {key}", "bold"), Text(meaning)) for key, meaning in keys.items()]
    return pane_render.labelled(rows[1:], width)


WELCOME = """[b]No tasks yet[/b]

A task is an agent at work in a sandbox, on its own copy of a
git repository. You get a branch to review.

Press [b reverse] s [/] to start one here. Or, in any repository:

  [$text-accent]agentguard run claude[/]
  [$text-accent]agentguard run -d codex exec "fix the tests"[/]

Then leave this open. It shows each task's screen, traffic and
changes, and asks you before one reaches an unknown host.

[b reverse] ? [/] lists the keys."""
