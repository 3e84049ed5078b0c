"""Makes docs/tui.svg: `tests/run tests/screenshot.py`. The daemon and the agents are real; the model is a mock."""

import asyncio
import re

from support.agents import CLAUDE, CODEX, install, route
from support.isolation import CHECKOUT
from support.model import Model
from support.tui import opened
from support.user import wait_for

# Opened before the test becomes another user.
PICTURE = (CHECKOUT / "docs/tui.svg").open("a")

CLIENT = """import time

import requests


def fetch(url: str) -> dict:
    reply = requests.get(url)
    return reply.json()
"""
RETRYING = """import time

import requests


def fetch(url: str, tries: int = 3) -> dict:
    for attempt in range(tries):
        reply = requests.get(url, timeout=10)
        if reply.status_code < 500:
            return reply.json()
        time.sleep(2**attempt)  # back off
    raise TimeoutError(f"{url} failed {tries} times")
"""
WORK = """import random, sys, time
random.seed(sys.argv[1])
kept = []
for _ in range(100):
    kept.append(b"x" * random.randrange(6_000_000))
    until = time.time() + (busy := random.random() ** 2)
    while time.time() < until: pass
    time.sleep(1 - busy)
"""


def test_make_the_picture(user, serve, certificates):
    model = Model("")
    server = serve(model, certificates)
    for agent in (CLAUDE, CODEX):
        install(user, agent, server, certificates)
    route(user, server, certificates, CLAUDE.host, CODEX.host)
    user.defaults("network.presets = []")
    web = user.make_repo(user.home / "web")
    user.repo = user.make_repo(user.home / "billing")
    user.commit({"src/client.py": CLIENT, "work.py": WORK})

    def start(name, command, *agent, **options):
        model.command = command
        user.ag("run", "--name", name, *agent, **options)

    start("update-docs", "echo more >> README; echo usage > USAGE", "claude", "-p", "Go", cwd=web)
    start("bump-deps", "echo 1 > requirements.txt", "codex", "exec", "Go", cwd=web)
    start("flaky-tests", "echo a > a.py; echo b > b.py; touch ready; python3 work.py 1", "-d", "codex", "Go")
    wait_for(lambda: "ready" in user.ag("diff", "--stat", "flaky-tests").stdout, 60)
    edit = f"cat > src/client.py <<'END'\n{RETRYING}END\necho 'export RETRIES=3' > .envrc"
    start("add-retries", f"{edit}\ncurl -s https://docs.example.com/ & python3 work.py 2", "-d", "claude", "Go")

    async def picture():
        async with opened(user, (124, 39)) as ui:
            await ui.press("4")
            await ui.see("Waiting for you", "back off")
            await ui.until(lambda: len(ui.app.board.usage["add-retries"].cpu) > 14)
            await ui.armed()
            return ui.app.export_screenshot(title="agentguard tui")

    svg = re.sub(r"@font-face \{.*?\}|<!--.*?-->", "", asyncio.run(picture()), flags=re.DOTALL)
    svg = svg.replace("Fira Code", '"DejaVu Sans Mono", Menlo, Consolas')
    svg = svg.replace("font-size: 20px", "font-size: 20.26px").replace("<svg ", '<svg xml:space="preserve" ', 1)
    assert re.findall(r"https?://[^\"]*", svg) == ["http://www.w3.org/2000/svg"]
    assert str(user.place) not in svg
    with PICTURE:
        PICTURE.truncate(0)
        PICTURE.writelines(f"{line.strip()}\n" for line in svg.splitlines() if line.strip())
