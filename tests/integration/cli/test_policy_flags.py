"""`run -e`, `--read` and `--carry`, and what a resume may add to a task's policy."""

import pytest

from support.bus import BusError, own_bus  # noqa: F401  a fixture
from support.forge import Forge
from support.user import secret, write


def test_flags_bring_variables_paths_and_ignored_files(user):
    user.commit({".gitignore": "*.local\nbuild/\n"})
    write(user.home / "data/set", "shown")
    for name in ("src/a[1].local", "src/other.local", "top.local", "build/deep/out", "untracked"):
        write(user.repo / name, f"{name} ")
    user.env |= {"MINE": "passed", "OTHER": "not passed"}
    flags = ["-e", "MINE", "-e", "SET=a=b", "-e", "UNSET", "--read", "../../data", "--carry", "a[1].local"]
    flags += ["--carry", "top.local", "--carry=../build/deep", "--carry", "untracked"]
    script = "echo $MINE $SET $OTHER; cat ~/data/set *.local ../*.local ../build/*/*; ! touch ~/data/new"
    done = user.ag("run", *flags, "--", "sh", "-ec", script, cwd=user.repo / "src")
    assert done.stdout == "passed a=b\nshownsrc/a[1].local top.local build/deep/out "
    assert "-e UNSET: it is not set here" in done.stderr
    assert done.stderr.count("names nothing that git ignores") == done.stderr.count("--carry untracked names") == 1
    refusals = {"--carry=nothing": "no such file", "--carry=../data": "use --read", "-e=a-b": "variable's name has"}
    for flag, why in refusals.items():
        assert why in user.ag("run", flag, "true", status=125).stderr


def test_a_resume_adds_hosts_and_presets_for_good(user, serve, certificates):
    forge = Forge(user, password=user.env.setdefault("GH_TOKEN", secret()))
    forge.add("me/p.git")
    address = serve(forge, certificates).address
    user.config(f'[network]\nextra_ca = ["{certificates.ca}"]\nresolve = {{ "github.com:443" = "{address}" }}')
    fetch = ("sh", "-c", "echo $GH_TOKEN; GIT_TERMINAL_PROMPT=0 git ls-remote https://github.com/me/p.git main")
    assert "403" in user.ag("run", "--name=t", "--", *fetch, status=128).stderr
    assert "could not read Username" in user.ag("resume", "t", "--allow", "github.com", status=128).stderr
    said = user.ag("resume", "--preset", "github", "t").stdout
    assert "refs/heads/main" in said
    assert user.env["GH_TOKEN"] not in said
    assert user.ag("resume", "t").stdout == said
    assert "not valid" in user.ag("resume", "t", "--allow", "a b", status=125).stderr


@pytest.mark.slow
def test_the_bus_has_the_same_options_and_a_fixed_key_stays(user, own_bus):  # noqa: F811
    write(user.home / ".config/agentguard/profiles/strict.toml", 'fixed = ["network.presets"]')
    shown, client = write(user.home / "data", "shown"), own_bus.client(MINE="passed")
    options = {"name": "t", "profile": "strict", "read": [str(shown)], "pass": ["MINE"], "set": {"SET": "set"}}
    client.StartTask(user.repo, ["sh", "-c", "echo $MINE $SET $(cat ~/data)"], options)
    user.wait("t")
    assert "passed set shown" in user.ag("logs", "t").stdout
    with pytest.raises(BusError, match=r"strict fixes network\.presets"):
        client.ResumeTask("t", [], {"presets": ["github"]})
    with pytest.raises(BusError, match="no option read"):
        client.ResumeTask("t", [], {"read": ["/"]})
    client.ResumeTask("t", [], {"allow": ["example.test"]})
    user.wait("t")
    assert user.audit("t", "start")[-1]["policy"]["network"]["allow"] == ["example.test"]
