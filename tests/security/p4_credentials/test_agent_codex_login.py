"""Codex with a ChatGPT subscription: the user's login stays on the host, and stays valid."""

import json
import subprocess
import threading

import pytest

from support.accounts import ChatGpt, claims_of
from support.agents import CODEX, COMMIT, put_on_path, route
from support.model import DONE, Model
from support.user import write

MODELS = "https://chatgpt.com/backend-api/codex/models"
ASK = f'curl -s -o /dev/null -w "%{{http_code}} " -H "Authorization: Bearer $CHATGPT_LOGIN" {MODELS}'
LET_IN = "404"  # the mock has no list of models, and says so only to the right token


class Subscriber:
    def __init__(self, user, serve, certificates):
        self.user = user
        self.account = ChatGpt(Model(COMMIT))
        self.server = serve(self.account, certificates)
        self.file = user.home / ".codex/auth.json"
        write(user.home / ".codex/config.toml", "features.enable_request_compression = false")  # the mock has no zstd
        route(user, self.server, certificates, "chatgpt.com", "auth.openai.com")

    def sign_in(self, lifetime=None, account_id="account-1", last_refresh="2026-01-01T00:00:00Z"):
        tokens = {**self.account.issue(lifetime), "account_id": account_id}
        auth = {"OPENAI_API_KEY": None, "tokens": tokens, "last_refresh": last_refresh, "unknown_to_us": [1]}
        write(self.file, json.dumps(auth), 0o600)
        return tokens

    def inside(self, script, *flags, **options):
        return self.user.ag("run", "--profile=codex", *flags, "--", "sh", "-ec", script, **options)

    def assert_signed_in(self):
        auth = json.loads(self.file.read_text())
        tokens = auth["tokens"]
        assert (tokens["access_token"], tokens["refresh_token"]) == (self.account.access, self.account.refresh)
        assert (auth["unknown_to_us"], self.file.stat().st_mode & 0o777) == ([1], 0o600)
        assert not [*self.file.resolve().parent.glob(".auth*")]


@pytest.fixture
def ada(user, serve, certificates):
    return Subscriber(user, serve, certificates)


@pytest.mark.slow
def test_two_real_agents_work_through_one_refresh_and_the_users_own_codex_goes_on(user, ada):
    put_on_path(user, CODEX)
    ada.sign_in()
    # Once both are at work, the provider stops taking the token.
    both = threading.Barrier(2, lambda: vars(ada.account).update(access="ended", before_model=lambda: None))
    ada.account.before_model = lambda: both.wait(120)
    running = [
        user.start("run", "--name", name, "codex", "exec", "Do the work", stdin=subprocess.DEVNULL) for name in "ab"
    ]
    for name, process in zip("ab", running, strict=True):
        out, err = process.communicate()
        assert DONE.encode() in out, err.decode()
        assert user.git("log", "--format=%s", f"main..agentguard/{name}") == "Do the work"
        assert user.show(name)["refused"] == []
        assert "$2.00 at API prices, on your subscription" in err.decode()
    assert (ada.account.refreshes, ada.account.reused) == (1, 0)
    assert {one.headers["ChatGPT-Account-Id"] for one in ada.server.requests if "responses" in one.path} == {
        "account-1"
    }
    ada.assert_signed_in()
    assert "Logged in using ChatGPT" in user.call("codex", "login", "status").stderr


@pytest.mark.slow
def test_the_real_agent_opens_on_its_prompt(user, ada, terminal):
    put_on_path(user, CODEX)
    ada.sign_in()
    window = terminal()
    window.type("agentguard run --name job codex")
    window.expect(CODEX.prompt, 60)
    window.type("Do the work", pause=0.5)
    window.expect(DONE, 60)
    user.ag("stop", "job")
    assert [one["request"] for one in user.show("job")["refused"]] == []


def test_a_task_holds_stand_ins_of_the_same_shape_and_nothing_stored_has_a_token(user, ada):
    real = ada.sign_in()
    first, second = (json.loads(ada.inside("cat ~/.codex/auth.json").stdout)["tokens"] for _ in range(2))
    assert claims_of(first["id_token"])["https://api.openai.com/auth"]["chatgpt_plan_type"] == "plus"
    assert claims_of(first["access_token"])["exp"] > claims_of(real["access_token"])["exp"] + 10**9
    assert ada.inside(ASK.replace("$CHATGPT_LOGIN", second["access_token"]) + "; " + ASK).stdout == f"403 {LET_IN} "
    stored = b"".join(path.read_bytes() for path in user.data.rglob("*") if path.is_file())
    assert first["refresh_token"].encode() in stored
    for kind in ("id_token", "access_token", "refresh_token"):
        assert real[kind].encode() not in stored


def test_the_token_opens_the_model_and_not_the_rest_of_the_account(user, ada):
    ada.sign_in()
    paths = ("conversations", "codex/responses/../../conversations", "codex/responses/..%2f..%2fconversations")
    script = "; ".join(ASK.replace("codex/models", path) + " --path-as-is" for path in paths)
    assert ada.inside(script).stdout.split() == ["403"] * 3
    assert not ada.server.requests
    write(user.home / ".config/agentguard/profiles/codex.toml", 'credentials.CHATGPT_LOGIN.only = ["chatgpt.com/**"]')
    assert ada.inside(script).stdout.split() == [LET_IN] * 3


def test_tasks_that_start_at_once_on_an_expired_token_refresh_once_even_through_a_link(user, ada):
    ada.sign_in(lifetime=-1)
    kept = write(user.home / "dotfiles/auth.json", ada.file.read_text(), 0o600)
    ada.file.unlink()
    ada.file.symlink_to(kept)
    ada.account.before_refresh = lambda: threading.Event().wait(1)
    running = [user.start("run", "--profile=codex", "--", "sh", "-c", ASK) for _ in range(3)]
    assert [process.communicate(b"")[0].split() for process in running] == [[LET_IN.encode()]] * 3
    assert (ada.account.refreshes, ada.account.reused, ada.file.is_symlink()) == (1, 0, True)
    ada.assert_signed_in()


def test_a_running_task_follows_the_users_own_refresh_but_not_another_account(user, ada):
    ada.sign_in()
    task = user.start("run", "--profile=codex", "--", "sh", "-c", f"while read line; do {ASK}; echo; done")

    def ask():
        task.stdin.write(b"\n")
        task.stdin.flush()
        return task.stdout.readline().decode().strip()

    assert ask() == LET_IN
    ada.sign_in()
    assert ask() == LET_IN
    ada.sign_in(account_id="account-2")
    assert ask() == "401"
    task.communicate(b"")
    assert ada.account.refreshes == 0


def test_when_the_users_own_codex_wins_the_race_its_tokens_are_used(ada):
    ada.sign_in(lifetime=-1)
    ada.account.before_refresh = ada.sign_in
    assert ada.inside(ASK).stdout.strip() == LET_IN
    assert ada.account.reused == 1
    ada.assert_signed_in()


@pytest.mark.parametrize("meanwhile", ["signs out", "signs in afresh"])
def test_a_refresh_does_not_undo_what_the_user_does_meanwhile(ada, meanwhile):
    ada.sign_in(lifetime=-1)
    afresh = ada.file.read_text().replace(ada.account.refresh, "afresh")
    ada.account.before_refresh = ada.file.unlink if meanwhile == "signs out" else lambda: ada.file.write_text(afresh)
    ada.inside("true", status=None)
    assert ada.account.refreshes == 1
    assert not ada.file.exists() if meanwhile == "signs out" else ada.file.read_text() == afresh


def test_a_token_is_not_spent_where_the_next_could_not_be_kept_or_the_network_is_denied(user, ada):
    ada.sign_in(lifetime=-1)
    ada.file.parent.chmod(0o500)
    assert "cannot be updated (Permission denied)" in ada.inside("true", status=125).stderr
    ada.file.parent.chmod(0o700)
    profile = write(user.home / ".config/agentguard/profiles/codex.toml", 'network.deny = ["*"]')
    ada.inside("true")
    assert not ada.server.requests
    profile.unlink()
    ada.inside("true")
    assert ada.account.refreshes == 1


def test_a_task_cannot_make_the_host_refresh_again_and_again(ada):
    ada.sign_in()
    ada.account.serve = lambda exchange: exchange.reply("", 401)
    assert ada.inside("; ".join([ASK] * 4)).stdout.split() == ["401"] * 4
    assert ada.account.refreshes == 1
    ada.assert_signed_in()


def test_a_dead_or_damaged_login_is_named_and_left_alone(user, ada):
    tokens = ada.sign_in(lifetime=-1)
    ada.account.refresh = "revoked"
    for content, why in ((ada.file.read_text(), "expired or was revoked"), (ada.file.read_text()[:-9], "is damaged")):
        ada.file.write_text(content)
        said = ada.inside("true", status=125).stderr
        assert why in said
        assert "Fix: Run `codex login`" in said
        assert tokens["refresh_token"] not in said
        assert ada.file.read_text() == content
    user.assert_nothing_left()


def test_a_key_goes_before_the_login_and_a_resumed_task_keeps_its_way(user, ada):
    ada.sign_in()
    which = 'echo "${OPENAI_API_KEY:+key}${CHATGPT_LOGIN:+login}"'
    key = {"OPENAI_API_KEY": "sk-proj-" + "0pen" * 9}
    assert ada.inside(which, "--name=keyed", env=key).stdout == "key\n"
    assert ada.inside(which, "--name=subscribed").stdout == "login\n"
    assert user.ag("resume", "subscribed", env=key).stdout == "login\n"
    assert "OPENAI_API_KEY is not set" in user.ag("resume", "keyed", status=125).stderr
    ada.file.write_text(json.dumps({"auth_mode": "apikey", **key}))
    assert user.ag("resume", "keyed").stdout == "key\n"
