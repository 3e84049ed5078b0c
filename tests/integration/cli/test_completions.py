"""Completion in the real shells, and the examples in `--help`."""

import pytest

from support.user import need, wait_for, write

SHELLS = {
    "bash": "source <(agentguard completions bash)",
    "zsh": "autoload compinit; compinit -uD; source <(agentguard completions zsh)",
    "zsh from fpath": "agentguard completions zsh > ~/_agentguard; fpath=(~ $fpath); autoload compinit; compinit -uD",
    "fish": "set fish_autosuggestion_enabled 0; agentguard completions fish | source",
}
FLAGS = {"bash": "--norc", "zsh": "-f", "fish": "-N"}


@pytest.mark.parametrize("setup", SHELLS)
@pytest.mark.sample(1)
def test_tab_completes_in_the_shell(user, terminal, setup):
    shell = setup.split()[0]
    user.task("mkdir .husky; touch '.husky/a b:c' '.vscode$(touch pwned)' .envrc", name="fix-login")
    asked = user.approvals()[0]["id"]
    write(tool := user.home / "bin/zebra-tool", "", 0o755)
    window = terminal(columns=160)
    window.type(f"PATH=$PATH:{tool.parent} {need(shell)} {FLAGS[shell]}")
    window.type(f"{SHELLS[setup]}; printf 'ready-%s\\n' now")
    window.expect("ready-now")
    for typed, completed in {
        "appl": "apply",
        "diff --stat fi": "diff --stat fix-login",
        "merge --sq": "merge --squash",
        f"approve {asked[:5]}": f"approve {asked}",
        f"approve {asked} --scope al": f"approve {asked} --scope always",
        "approve --scope=ta": "approve --scope=task",
        "release fix-login .hu": r"release fix-login .husky/a\ b",
        "run --profile reado": "run --profile readonly",
        "run -d zebra-t": "run -d zebra-tool",
        "run cat REA": "run cat README",
    }.items():
        window("send-keys", "-l", f"agentguard {typed}\t")
        wait_for(lambda: f"agentguard {completed}" in window.screen().rstrip().split("\n")[-1], explain=window.screen)  # noqa: B023
        window.press("C-u")


def test_what_is_offered(user):
    def offered(*words):
        return [line.split("\t")[0] for line in user.ag("completions", "bash", "--", *words).stdout.splitlines()]

    assert offered("show", "") == []
    assert not user.data.exists()
    user.task("mkdir .husky; touch .husky/plain '.husky/$(id)' \"$(printf '.husky/a\\nb')\"", name="done")
    user.background("echo ready; sleep 600", name="live")
    assert (offered("attach", ""), offered("rm", "done", ""), offered("show", "done", "")) == (["live"], ["live"], [])
    assert (len(user.show("done")["held"]), offered("release", "done", "")) == (3, [".husky/plain"])
    assert offered("run", "--from", "") == ["agentguard/done"] * bool(user.branches()) + ["main"]
    assert offered("run", "--name", "") == offered("nonsense", "") == []
    assert offered("run", "claude", "--na") == [":files"]
    assert offered("resume", "done", "--", "") == [":command"]
