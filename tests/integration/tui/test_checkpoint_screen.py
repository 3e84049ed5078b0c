"""The TUI's timeline."""

import asyncio

import pytest
from agentguard_tui import dialogs

from support.tui import opened


@pytest.mark.slow
def test_checkpoints_are_read_taken_rewound_to_and_forked_by_keys(user, monkeypatch):
    monkeypatch.setattr(dialogs, "TOAST_SECONDS", 3600)
    user.task(r"""echo early > file; echo x > .envrc; git add -A; git commit -qm "$(printf '[b]sly\033[31m')" """)

    async def drive():
        async with opened(user, size=(80, 24)) as tui:
            await tui.press("c", "7")  # outside the timeline, its keys do nothing
            await tui.see("7 Timeline", "No checkpoint yet")
            await tui.press("c")
            await tui.see("▸● 1", r"1 held · [b]sly\x1b[31m", "HELD")
            await asyncio.to_thread(user.ag, "resume", "t", "--", "sh", "-c", "echo late > file")
            await asyncio.to_thread(user.ag, "checkpoints", "t", "-m", "by hand")
            await tui.see("▸● 2", "by hand", "- early", "+ late")
            await tui.press("comma")
            await tui.see("▸◆ 1", "HELD")
            for key, title, content, at in (("w", "Rewind t to 1?", "early", 1), ("u", "Undo the last", "late", 2)):
                await tui.press(key)
                await tui.see(title)
                await tui.press("enter")
                await tui.until(lambda at=at: f"At checkpoint {at}" in tui.toasts())
                await tui.see(f"▸● {at}")
                assert user.git("show", "agentguard/t:file") == content
            await tui.click("Timeline", offset=(10, 1))
            await tui.see("▸◆ 1")
            await tui.press("f")
            await tui.fill(command="cat file", name="other")
            await tui.press("enter")
            await tui.until(lambda: tui.app.main_screen.table.chosen == "other")

    asyncio.run(drive())
    assert user.wait("other")["forked_from"] == "t:1"
    assert user.ag("logs", "other").stdout.strip() == "early"
