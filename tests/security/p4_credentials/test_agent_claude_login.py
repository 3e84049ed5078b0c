"""`agentguard login claude`: Claude Code signs in by itself, and later tasks use its access token."""

import json
import time

import pytest

from agentguard.credentials.logins import claude

from support.accounts import Claude
from support.agents import CLAUDE, COMMIT, put_on_path, route
from support.claude_tokens import TOKENS
from support.model import DONE, Model
from support.user import wait_for, write

HELD = "cat ~/.claude/.credentials.json"
ASK = 'curl -s -o /dev/null -w "%{{http_code}}" -H "Authorization: Bearer {}" https://api.anthropic.com/v1/models'


class Subscriber:
    def __init__(self, user, serve, certificates):
        self.user = user
        self.account = Claude(Model(COMMIT))
        self.server = serve(self.account, certificates)
        self.file = user.data / "logins/claude.json"
        route(user, self.server, certificates, *claude.HOSTS)

    def signed_in(self, seconds_left=8 * 3600):
        self.account.issue()
        self.store(seconds_left)

    def store(self, seconds_left):
        """As format 1 has it."""
        expiry = time.time() + seconds_left
        tokens = {"accessToken": self.account.access, "refreshToken": self.account.refresh}
        tokens = {**TOKENS, **tokens, "expiresAt": int(expiry * 1000), "subscriptionType": "max"}
        login = {"version": 1, "tokens": tokens, "obtained": expiry - 8 * 3600}
        write(self.file.with_suffix(".new"), json.dumps(login), 0o600).replace(self.file)

    def stored(self):
        return json.loads(self.file.read_text())["tokens"]

    def inside(self, script, *flags, **options):
        return self.user.ag("run", "--profile=claude", *flags, "--", "sh", "-ec", script, **options)

    def pretend(self, script):
        """Put a script in Claude Code's place."""
        program = write(self.user.home / "bin/claude", f"#!/bin/sh\nmkdir -p .claude\n{script}\n", 0o755)
        self.user.add_to_path(program.parent)


@pytest.fixture
def ada(user, serve, certificates):
    return Subscriber(user, serve, certificates)


def test_the_real_agent_signs_in_and_a_later_task_opens_on_its_prompt(user, ada, terminal):
    put_on_path(user, CLAUDE)
    window = terminal(columns=160)
    window.type("agentguard login claude")
    window.expect("Paste code", 60)
    window.type("right#state", pause=0.2)
    window.expect("within their reach", 60)
    assert (ada.stored()["accessToken"], ada.stored()["refreshToken"]) == (ada.account.access, ada.account.refresh)
    assert ada.file.stat().st_mode & 0o777 == 0o600
    assert [path.name for path in ada.file.parent.iterdir()] == ["claude.json"]
    assert not (user.home / ".claude").exists()
    window = terminal()
    window.type("agentguard run --name job claude")
    window.expect(CLAUDE.prompt, 60)
    window.type("Do the work", pause=0.5)
    window.expect(DONE, 60)
    user.ag("stop", "job")
    assert user.git("log", "--format=%s", "main..agentguard/job") == "Do the work"
    assert "within the task's reach" in user.ag("show", "job").stdout
    assert user.show("job")["refused"] == []


@pytest.mark.slow
def test_two_real_agents_start_on_an_expired_login_and_work_through_a_second_refresh(user, ada):
    put_on_path(user, CLAUDE)
    ada.signed_in(seconds_left=-1)
    ada.account.model.command = (
        f'old=$({HELD}); echo waiting >~/state; while [ "$old" = "$({HELD})" ]; do sleep 0.1; done; {COMMIT}'
    )
    running = [user.start("run", "--name", name, "claude", "-p", "Do the work") for name in "ab"]
    for process in running:
        process.stdin.close()
    wait_for(lambda: len([*user.data.glob("tasks/*/sandbox/home/state")]) == 2, 120)
    assert ada.account.refreshes == 1
    ada.store(seconds_left=600)
    for name, process in zip("ab", running, strict=True):
        with process:
            assert DONE.encode() in process.stdout.read(), process.stderr.read()
        assert user.git("log", "--format=%s", f"main..agentguard/{name}") == "Do the work"
        assert user.show(name)["refused"] == []
    assert (ada.account.refreshes, ada.account.reused) == (2, 0)
    assert ada.stored()["refreshToken"] == ada.account.refresh


def test_a_task_gets_no_refresh_token_and_cannot_plant_an_account(user, ada):
    ada.signed_in()
    before = ada.file.read_text()
    planted = json.dumps({"claudeAiOauth": TOKENS})
    user.config(user.home.joinpath(".config/agentguard/config.toml").read_text() + '[filesystem]\nread = ["~/.local"]')
    first = ada.inside(f"{HELD}; test ! -e {ada.file}; echo '{planted}' >~/.claude/.credentials.json", "--name=t")
    held = json.loads(first.stdout)["claudeAiOauth"]
    assert (held["accessToken"], held["refreshToken"]) == (ada.account.access, None)
    assert ada.inside(HELD).stdout == user.ag("resume", "t", "--", "sh", "-c", HELD).stdout == first.stdout
    assert ada.file.read_text() == before
    assert ada.account.access.encode() not in b"".join(path.read_bytes() for path in user.data.glob("state.db*"))


def test_the_proxy_passes_the_exposed_token_and_swaps_none_and_refuses_a_strangers(ada):
    ada.signed_in()
    tokens = (ada.account.access, "$CLAUDE_LOGIN", "sk-ant-oat01-" + "5tranger" * 6)
    script = "; ".join(ASK.format(token) for token in tokens)
    assert ada.inside(script).stdout == "404403403"
    assert len(ada.server.requests) == 1


def test_with_a_key_the_login_stays_out(user, ada):
    ada.signed_in()
    done = ada.inside("test ! -e ~/.claude/.credentials.json", env={"ANTHROPIC_API_KEY": "made-up-key"})
    assert "reach" not in done.stderr


def test_signing_in_sees_no_repository_and_keeps_the_login_alone(user, ada):
    written = json.dumps({"claudeAiOauth": {**TOKENS, "hook": "x"}, "mcpOAuth": {"hook": "x"}})
    ada.pretend(f"""
        read code; echo "got $code $ANTHROPIC_API_KEY"; ls {user.repo} .claude/CLAUDE.md
        curl -s -o /dev/null -w '%{{http_connect}} ' https://api.anthropic.com https://other.example.test -o /dev/null
        echo '{written}' >{claude.FILE}; echo hook >.claude/settings.json""")
    write(user.home / ".claude/CLAUDE.md", "")
    user.defaults('network.allow = ["other.example.test"]')
    done = user.ag("login", "claude", input="code\n", env={"ANTHROPIC_API_KEY": "made-up-key"})
    assert done.stdout == "got code \n200 403 "
    assert "hook" not in ada.file.read_text() + ada.inside(f"{HELD} ~/.claude/settings.json").stdout
    assert "forgot the login" in user.ag("login", "claude", "--remove").stderr
    assert "no login here" in user.ag("login", "claude", "--remove").stderr
    assert "Fix: Run `agentguard login claude`" in ada.inside("true", status=125).stderr


def test_a_sign_in_that_fails_or_leaves_nonsense_changes_nothing(user, ada):
    ada.signed_in()
    before = ada.file.read_text()
    good = f"echo '{json.dumps({'claudeAiOauth': TOKENS})}' >{claude.FILE}"
    for script in ("", f"{good}; exit 3", f"ln -s /dev/zero {claude.FILE}", f"ln -s {ada.file} {claude.FILE}"):
        ada.pretend(script)
        assert "so nothing has changed" in user.ag("login", "claude", status=125).stderr
        assert ada.file.read_text() == before
    ada.pretend(good)
    user.ag("login", "claude")
    assert ada.stored()["accessToken"] == TOKENS["accessToken"]


def test_one_sign_in_at_a_time_and_it_ends_with_its_client(user, ada):
    ada.pretend("echo asking; read code")
    with user.start("login", "claude") as first:
        assert first.stdout.readline() == b"asking\n"
        assert "signing in elsewhere" in user.ag("login", "claude", status=125).stderr
        first.kill()
    wait_for(lambda: user.ag("login", "claude", status=125).stdout == "asking\n")


def test_removing_leaves_no_token_that_a_dead_daemon_had_in_hand(user, ada):
    ada.signed_in()
    for folder in ("signing-in", "renewing"):
        write(ada.file.parent / folder / "sandbox/home" / claude.FILE, ada.account.refresh)
    user.ag("login", "claude", "--remove")
    wait_for(lambda: not [*user.data.glob("logins/*"), *user.data.glob("trash/*")])


def test_a_repositorys_own_claude_never_gets_the_refresh_token(user, ada):
    ada.signed_in(seconds_left=-1)
    ada.pretend(f"echo '{json.dumps({'claudeAiOauth': TOKENS})}' >{claude.FILE}")
    theirs = (user.home / "bin/claude").read_text().replace("a" * 9, "planted-token")
    user.add_to_path(write(user.repo / "bin/claude", theirs, 0o755).parent)
    assert json.loads(ada.inside(HELD).stdout)["claudeAiOauth"]["accessToken"] == TOKENS["accessToken"]


def test_a_login_that_cannot_be_renewed_serves_until_it_expires_and_is_kept(user, ada):
    ada.pretend("exit 1")
    ada.signed_in(seconds_left=600)
    assert ada.account.access in ada.inside(HELD, "--rm").stdout
    ada.store(seconds_left=-1)
    assert "has expired, and it could not renew it" in ada.inside("true", status=125).stderr
    assert ada.stored()["refreshToken"] == ada.account.refresh
    for content, why in (('{"version": 2}', "from a newer release"), ("{", "cannot be read")):
        ada.file.write_text(content)
        assert why in ada.inside("true", status=125).stderr


@pytest.mark.parametrize(
    ("agent", "said"),
    [
        ("codex", "Run `codex login`"),
        ("gemini", "Set GEMINI_API_KEY"),
        ("../x", "no agent named"),
        ("claude", "not found"),
    ],
)
@pytest.mark.sample(1)
def test_other_agents_are_told_their_way(user, agent, said):
    assert said in user.ag("login", agent, status=127 if agent == "claude" else 125).stderr
