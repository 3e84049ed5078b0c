"""The main job from a fresh installation outside the checkout, with only the declared dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import isolation
from support.model import Model
from support.user import need, secret


def pip_env(place):
    """How this machine reaches its package index."""
    names = ("PIP_", "SSL_", "REQUESTS_", "HTTP_", "HTTPS_", "NO_PROXY", "PATH")
    env = {name: value for name, value in os.environ.items() if name.upper().startswith(names)}
    return env | {"HOME": str(place)}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_claude_commits_through_an_installed_agentguard(user, serve, certificates, terminal, source):
    def online(*command):
        done = isolation.with_network(subprocess.run, command, env=pip_env(user.place), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    copy, venv = user.place / "source", user.place / "venv"
    shutil.copytree(isolation.CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    user.sh("git init -q; git add -A; git commit -qm all", cwd=copy)
    user.call(sys.executable, "-m", "venv", "--without-pip", venv)
    if source == "wheel":
        online(sys.executable, "-m", "build", copy)  # by way of the source archive
    package = next(copy.glob("dist/*.whl")) if source == "wheel" else f"git+file://{copy}"
    online(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile", package)
    shutil.rmtree(copy)

    user.program = str(venv / "bin/agentguard")
    user.add_to_path(Path(need("claude")).parent)
    user.env["ANTHROPIC_API_KEY"] = key = secret()
    server = serve(Model("touch work .envrc && git add -A && git commit -qm work"), certificates)
    user.config(
        f'[network]\nextra_ca = ["{certificates.ca}"]\nresolve = {{ "api.anthropic.com:443" = "{server.address}" }}'
    )
    user.ag("run", "--name=t", "claude", "-p", "Do the work")
    assert user.git("diff", "--name-only", "main", "agentguard/t") == "work"
    assert server.requests[-1].headers["x-api-key"] == key
    assert list(venv.glob("lib/*/site-packages/agentguard/_shipped/systemd/agentguard.apparmor"))
    assert not list(venv.glob("lib/*/site-packages/tui"))
    window = terminal()
    window.type("agentguard tui")
    window.expect("finished · claude · jail")
