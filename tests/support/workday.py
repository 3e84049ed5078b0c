"""Six tasks of real agents in the middle of a day's work, for the manual. The model is a mock."""

import json
import re

from support.agents import CLAUDE, CODEX, install, route
from support.conversation import Conversation
from support.user import wait_for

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
TEST = """from src.client import fetch


def test_a_server_error_is_retried(server):
    server.answers = [503, 503, 200]
    assert fetch(server.url) == {"ok": True}
"""
QUESTION = "Should old invoices be migrated too?"


def _commit(subject, **files):
    writes = "".join(f"cat > {path} <<'END'\n{text}END\n" for path, text in files.items())
    return f"{writes}git add -A; git commit -qm '{subject}'\n"


# Each task's agent, its prompt, and what the model has it run. None asks QUESTION.
TASKS = {
    "bump-deps": (
        "codex exec",
        "Update the pinned dependencies",
        _commit("Update the pins", pins="requests 2.32\n" * 9),
    ),
    "tax-rates": ("codex", "Read tax rates from the config", _commit("Read rates", **{"src/tax.py": "RATE = (\n"})),
    "retries": (
        "claude",
        "Retry failed requests, with backoff",
        _commit("Retry on server errors", **{"src/client.py": RETRYING, "README": "hello\nRequests are retried.\n"})
        + _commit("Test the retries", **{"tests/test_client.py": TEST}),
    ),
    "invoice-ids": ("claude", "Give invoices sortable ids", None),
    "logging": (
        "claude",
        "Log each request and its status",
        _commit("Log requests", **{"src/client.py": CLIENT.replace("(url)\n", "(url)\n    log(url, reply)\n")})
        + "sleep 900",
    ),
    "api-docs": ("claude", "Document the public API", "echo usage > USAGE; curl -s https://docs.example.com/"),
}

_LOOK_UP = "curl -s http://docs.example.test/ > LIMITS; git add -A; git commit -qm 'Copy the limits'"
# Later prompts, by a part of their text.
_FOLLOW_UPS = {
    "cap": (
        "Cap the delay",
        _commit("Cap it", **{"src/client.py": RETRYING.replace("2**attempt", "min(2**attempt, 30)")}),
    ),
    "limits": ("Look up the rate limits", _commit("Note the limits", **{".envrc": "export TRIES=3\n"}) + _LOOK_UP),
    "ulid": ("Use ULIDs", _commit("Use ULIDs", **{"src/ids.py": "import ulid\n"})),
    "mend": ("Fix the cause, and commit", _commit("Mend the rate", **{"src/tax.py": "RATE = 0.2\n"})),
}
_ORDERS = {name: task[1:] for name, task in TASKS.items()} | _FOLLOW_UPS


class _Scripted(Conversation):
    """Takes each known prompt for an order, and reports as many tokens as a real turn has."""

    def __call__(self, exchange):
        body = exchange.read()
        for name, (prompt, script) in _ORDERS.items():
            body = body.replace(prompt.encode(), f"%%{'run' if script else 'ask'} {name}%%".encode())
        exchange.read = lambda: body
        super().__call__(exchange)

    def _call(self, results, names):
        if not (call := super()._call(results, names)):
            self.command = _ORDERS.get(self.command, ("", self.command))[1]
        elif "questions" in call[1]:
            options = [{"label": "Yes", "description": "One pass"}, {"label": "No", "description": "Only new ones"}]
            call[1]["questions"][0] |= {"question": QUESTION, "header": "Migration", "options": options}
        else:
            self.command = call[1]["command"] = _ORDERS[self.command][1]
        return call

    def _numbered(self, events):
        text = re.sub(r'"input_tokens": \d+', '"input_tokens": 41000', json.dumps(super()._numbered(events)))
        return json.loads(re.sub(r'"output_tokens": \d+', '"output_tokens": 3800', text))


def prepare(user, serve, certificates):
    """Give the user both agents and a repository, and return the model."""
    server = serve(model := _Scripted(), certificates)
    for agent in (CLAUDE, CODEX):
        install(user, agent, server, certificates)
    route(user, server, certificates, CLAUDE.host, CODEX.host, prices="")  # real counts, at the real prices
    user.repo = user.make_repo(user.home / "billing")
    user.commit({"src/client.py": CLIENT, "tests/conftest.py": ""})
    return model


def begin(user, serve, certificates):
    """Start the tasks. One gets merged, one fails its check, one asks, and one waits for an approval."""
    model = prepare(user, serve, certificates)
    user.defaults('check = "python3 -m compileall -q src"\nnetwork.presets = []\napprovals.timeout = "15m"')
    for count, (name, (agent, prompt, _)) in enumerate(TASKS.items(), 1):
        user.ag("run", "-d", "--name", name, *agent.split(), prompt)
        wait_for(lambda count=count: len(model.obeyed) == count, 180)
    user.ag("wait", "--timeout", "3m", *(name for name in TASKS if name != "logging"))
    user.ag("merge", "--check", "bump-deps")
    user.ag("check", "retries")
    user.ag("check", "tax-rates", status=1)
    wait_for(lambda: user.show("retries")["conflicts"], 90)
