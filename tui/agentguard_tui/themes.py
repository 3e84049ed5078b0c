"""The light and the dark theme, and remembering which theme the user chose."""

import contextlib
import json
import os

from rich.terminal_theme import TerminalTheme
from textual.theme import Theme

from agentguard import paths

FORMAT = 1

DARK = Theme(
    "agentguard-dark",
    primary="#58a6ff",
    accent="#58a6ff",
    warning="#e3b341",
    error="#ff7b72",
    success="#56d364",
    foreground="#e6edf3",
    background="#11151c",
    surface="#1a202a",
    panel="#262e3b",
)
LIGHT = Theme(
    "agentguard-light",
    primary="#0969da",
    accent="#0969da",
    warning="#9a6700",
    error="#cf222e",
    success="#1a7f37",
    foreground="#1f2328",
    background="#ffffff",
    surface="#f3f5f8",
    panel="#e1e6ec",
    dark=False,
)


def _terminal(colours: str) -> TerminalTheme:
    background, foreground, *named = ((red, green, blue) for red, green, blue in map(bytes.fromhex, colours.split()))
    return TerminalTheme(background, foreground, named[:8], [named[8], *named[1:8]])


# What the names of colours mean, in our texts and on an agent's screen: the background, the foreground,
# black, red, green, yellow, blue, magenta, cyan, white and bright black.
DARK_NAMES = _terminal("11151c e6edf3 484f58 ff7b72 56d364 e3b341 79c0ff d2a8ff 56d4dd d0d7de 8b949e")
LIGHT_NAMES = _terminal("ffffff 1f2328 24292f cf222e 1a7f37 9a6700 0969da 8250df 1b7c83 6e7781 57606a")


def _file() -> str:
    return os.path.join(paths.data_dir(os.environ), "tui.json")


def _stored() -> dict[str, object]:
    with contextlib.suppress(OSError, ValueError), open(_file()) as file:
        if isinstance(stored := json.load(file), dict):
            return stored
    return {"version": FORMAT}


def preferred() -> str:
    """Return the theme's name: TEXTUAL_THEME, or the last one chosen, or one that suits the terminal's background."""
    stored = _stored()
    chosen = os.environ.get("TEXTUAL_THEME") or (stored.get("version") == FORMAT and stored.get("theme"))
    return str(chosen or (LIGHT if os.environ.get("COLORFGBG", "").endswith((";7", ";15")) else DARK).name)


def remember(name: str) -> None:
    if _stored().get("version") == FORMAT:
        with contextlib.suppress(OSError), open(_file(), "w") as file:
            json.dump({"version": FORMAT, "theme": name}, file)
