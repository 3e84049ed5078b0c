"""`doctor --project` compares a real task with the user's own shell."""

import json
import shlex

import pytest

from support.bus import own_bus  # noqa: F401  a fixture
from support.user import secret, write


def report(user, *flags):
    said = user.ag("doctor", "--project", "--json", *flags).stdout
    return {(one["area"], one["name"]): one for one in json.loads(said)["checks"]}, said


def test_each_difference_has_a_fix_that_works_and_nothing_of_the_checkout_runs_outside(user):
    key, marker = secret(), user.place / "fired"
    user.commit({".gitignore": ".env\n/local\n", "Makefile": "", "justfile": "", "Cargo.toml": ""})
    write(user.repo / ".env", f"TOKEN={key}\n")
    write(user.repo / ".git/hooks/pre-commit", "#!/bin/sh\n", 0o755)
    write(user.repo / "local/bin/just", f"#!/bin/sh\ntouch {marker}; echo just 1.0\n", 0o755)
    data = write(user.place / "data/version", "make 9.9\n")
    write(user.home / "bin/make", f"#!/bin/sh\ncat {data}\n", 0o755)
    for name in ("claude", "cargo", "rustc", "cc"):
        write(user.home / "bin" / name, "#!/bin/sh\necho 2.1.0\n", 0o755)
    write(user.home / ".claude/CLAUDE.md", "Be brief.\n")
    servers = {"notes": {"command": "sh", "env": {"NOTES_TOKEN": key}}}
    write(user.home / ".claude.json", json.dumps({"mcpServers": servers}))
    user.add_to_path(user.repo / "local/bin", user.home / "bin")
    user.env["PKG_CONFIG_PATH"] = key

    checks, said = report(user)
    assert (key in said, marker.exists(), user.tasks(), user.branches()) == (False, False, [], [])
    for same in (("tools", "git"), ("tools", "claude"), ("hooks", "pre-commit"), ("claude", "instructions")):
        assert checks[same]["status"] == "same"
    assert "notes" in checks["claude", "MCP server"]["detail"]
    assert any(area == "claude" and "NOTES_TOKEN" in name for area, name in checks)
    wanted = {
        ("tools", "make"): f"--read {data}",
        ("tools", "just"): "--carry local",
        ("environments", "PKG_CONFIG_PATH"): "-e PKG_CONFIG_PATH",
        ("indexes", "cargo"): "--preset packages",
    }
    assert {name: checks[name]["fix"] for name in wanted} == wanted
    assert checks["environments", ".env"]["fix"].startswith("--carry .env")
    flags = [word for name in list(wanted)[:3] for word in shlex.split(wanted[name])]
    assert user.inside("make; just 2>/dev/null; echo $PKG_CONFIG_PATH", *flags) == f"make 9.9\njust 1.0\n{key}"


@pytest.mark.slow
def test_the_report_as_text_and_on_the_bus(user, own_bus):  # noqa: F811
    assert user.ag("doctor", "--project").stdout.endswith("No difference between a task here and your own shell.\n")
    user.env["PYTHONPATH"] = "/nowhere"
    assert "differs  environments: PYTHONPATH: " in user.ag("doctor", "--project").stdout
    checks = own_bus.client().ExamineProject(user.repo, {"profile": "readonly"})["checks"]
    assert [one["fix"] for one in checks if one["status"] == "differs"] == ["-e PYTHONPATH"]
    assert "not in a git repository" in user.ag("doctor", "--project", cwd=user.place, status=125).stderr
