"""Makes docs/tui.svg: `tests/run tests/screenshot.py`. The daemon and the agents are real; the model is a mock."""

import re

from support import workday
from support.isolation import CHECKOUT
from support.tui import in_a_loop, opened

# Opened before the test becomes another user.
PICTURE = (CHECKOUT / "docs/tui.svg").open("a")


@in_a_loop
async def test_make_the_picture(user, serve, certificates):
    workday.begin(user, serve, certificates)
    async with opened(user, (124, 40)) as ui:
        ui.app.main_screen.choose("retries")
        await ui.press("4")
        await ui.see("Waiting for you", "2 commits")
        await ui.press("c", "right_square_bracket", *["j"] * 13, "c")
        await ui.fill(comment="Cap the delay at 30 seconds, and add jitter.")
        await ui.press("enter")
        await ui.see("not sent yet", "┃ Cap")
        await ui.armed()
        svg = ui.app.export_screenshot(title="agentguard tui")

    svg = re.sub(r"@font-face \{.*?\}|<!--.*?-->", "", svg, flags=re.DOTALL)
    svg = svg.replace("Fira Code", '"DejaVu Sans Mono", Menlo, Consolas')
    svg = svg.replace("font-size: 20px", "font-size: 20.26px").replace("<svg ", '<svg xml:space="preserve" ', 1)
    assert re.findall(r"https?://[^\"]*", svg) == ["http://www.w3.org/2000/svg"]
    assert str(user.place) not in svg
    with PICTURE:
        PICTURE.truncate(0)
        PICTURE.writelines(f"{line.strip()}\n" for line in svg.splitlines() if line.strip())
