"""Freeze the release whose Python runs this, into tests/releases/VERSION.

    RELEASE/.venv/bin/python tests/freeze.py

Write that folder's config.toml first, with every key of the release.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from agentguard_tui import themes

import agentguard

from support import interface, isolation, releases, roots, transcript
from support.bus import Bus
from support.runners import kill_all
from support.servers import API, Certificates, Server
from support.user import wait_for, write

# Made again at need, or of use only to a daemon that runs.
_LEFT_OUT = re.compile(r"/agentguard/(spares|ahead|trash|runtimes|control\.sock|daemon\.log)$|\.sample$")


@contextlib.contextmanager
def new_user():
    place = Path(tempfile.mkdtemp(prefix="agentguard-freeze-", dir="/var/tmp"))
    try:
        with releases.user_at_location(place) as user:
            yield user
    finally:
        isolation.remove_tree(place)


def describe_interface(user):
    with contextlib.closing(Bus(user)):
        user.tasks()
        dbus = wait_for(lambda: interface.dbus_members(user))
    return {
        "commands": interface.commands(user),
        "config": interface.config_keys(),
        "dbus": dbus,
        "mcp": interface.mcp_tools(user),
        "sdk": interface.sdk(),
    }


def respond(exchange):
    body = exchange.read()
    if exchange.path == "/stream":
        exchange.stream([b"data: one\n\n", b"data: two\n\n"])
    else:
        exchange.reply({"/text": b"some text", "/binary": b"\xff\0\xfe"}.get(exchange.path, body))


def record_exchanges(user, path):
    certificates = Certificates(user.place / "certificates", [API])
    with contextlib.closing(Server(respond, certificates)) as server:
        user.config(f"""
            credentials.API_KEY = {{ hosts = ["{API}"], source = "env:API_KEY" }}
            network = {{ extra_ca = ["{certificates.ca}"], resolve = {{ "{API}:443" = "{server.address}" }} }}
        """)
        done = user.ag("run", "--name=recorded", "--record", path, "--", "python3", "-c", releases.CLIENT)
    user.ag("rm", "recorded")
    return certificates.ca, done.stdout


def store_settings(user):
    user.commit({".agentguard.toml": 'env.set.TRUSTED = "by the release"\n'})
    user.ag("trust", "--yes")
    user.config(f'credentials.API_KEY = {{ hosts = ["{API}"], source = "env:API_KEY" }}\ncheckpoints.auto = false\n')
    login = json.dumps({"claudeAiOauth": releases.TOKENS})
    script = f"#!/bin/sh\nmkdir -p .claude\necho '{login}' > .claude/.credentials.json\n"
    user.add_to_path(write(user.home / "bin/claude", script, 0o755).parent)
    user.ag("login", "claude")
    with mock.patch.dict(os.environ, user.env, clear=True):
        themes.remember(themes.LIGHT.name)


def store_tasks(user):
    for name, flags in (("merged", []), ("squashed", ["--squash"])):
        user.task(f"echo {name} > {name}.txt; git add -A; git commit -qm {name}", name=name)
        user.ag("merge", *flags, name)
    user.task(
        "echo work > work.txt; git add -A; git commit -qm 'Do the work'; mkdir .vscode; echo {} > .vscode/tasks.json;"
        "echo 'export A=1' > .envrc; echo all: > Makefile; echo remembered > ~/note; echo $API_KEY > ~/placeholder;"
        f"echo to stdout; {transcript.fetch('http://other.example.test/')} 2>/dev/null || echo to stderr >&2",
        name="held",
    )
    user.ag("release", "--yes", "held", ".vscode/tasks.json")
    user.task("echo one > step.txt", name="steps")
    user.ag("checkpoints", "steps", "--take", "-m", "the first step")
    user.ag("resume", "steps", "--", "sh", "-c", "echo two > step.txt")
    user.ag("rewind", "steps", 1)
    user.ag("fork", "steps", 1, "--name=forked", "--", "sh", "-c", "echo fork > fork.txt")
    user.task("echo opened > opened.txt", name="opened")
    write(Path(user.ag("open", "opened").stdout.strip(), "mine.txt"), "the user's edit\n")
    write(user.repo / "README", "edited\n")
    user.task("echo dirty > dirty.txt", "--dirty", name="dirty")
    user.git("checkout", "README")
    user.commit({"later.txt": "later\n"}, "later")
    user.ag("sync", "held")


def kill_daemon_during_task(user):
    user.background("echo unexported > crashed.txt; echo x > .envrc; echo ready; sleep 600", name="crashed")
    kill_all(user, *(task["name"] for task in user.tasks() if task["state"] == "running"))
    wait_for(lambda: user.ag("daemon", "status", status=None).returncode == 1)


def pack_home(user, archive):
    private = {str(path) for path in (isolation.CHECKOUT, Path(agentguard.__file__).parents[1], sys.prefix)}

    def take(member):
        if _LEFT_OUT.search(member.name):
            return None
        content = (user.place / member.name).read_bytes() if member.isfile() else member.linkname.encode()
        assert not any(path.encode() in content for path in private), f"{member.name} names a path of this machine"
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(archive, "w:xz") as packed:
        packed.add(user.home, "home", filter=take)


def freeze(out, kernel):
    def save(name, value):
        # An array of plain values stays on one line.
        text = json.dumps(value, indent=1)
        text = re.sub(r"\[\n[^\[{]*?\n *\]", lambda match: re.sub(r"\n *", " ", match[0]), text)
        write(out / f"{name}.json", text + "\n")

    with new_user() as user:
        save("interface", describe_interface(user))
    with new_user() as user:
        save("commands", transcript.record(user))
        save("image-commands", transcript.record_images(user, kernel))
    with new_user() as user:
        user.env["API_KEY"] = releases.KEY
        ca, printed = record_exchanges(user, out / "recording.jsonl")
        write(out / "recording.out", printed)
        # Each task has a copy of the system's certificates, which are not ours to keep.
        system = write(user.place / "system/ca-certificates.crt", ca.read_text()).parent
        with isolation.bind_mount(system, Path("/etc/ssl/certs")):
            user.ag("daemon", "stop")
            store_settings(user)
            store_tasks(user)
            save("tasks", releases.reports(user))
            kill_daemon_during_task(user)
        pack_home(user, out / "home.tar.xz")
        shutil.copy(ca, out / "company.pem")
    with new_user() as user:
        save("config", releases.read_config(user, out))


def main():
    release = releases.FOLDER / agentguard.__version__
    if (release / "home.tar.xz").exists():
        sys.exit(f"{release} is frozen already, and a release never changes.")
    if not (release / "config.toml").exists():
        sys.exit(f"Write {release}/config.toml first: copy the last release's, and add each new key.")
    os.umask(0o022)
    isolation.enter_user_namespace()
    isolation.seal()
    kernel = roots.kernel()
    with isolation.unprivileged():
        out = Path(tempfile.mkdtemp(prefix="agentguard-freeze-", dir="/var/tmp"))
    try:
        with isolation.unprivileged():
            shutil.copy(release / "config.toml", out)
            freeze(out, kernel)
        for path in out.iterdir():
            shutil.copyfile(path, release / path.name)
    finally:
        isolation.remove_tree(out)


if __name__ == "__main__":
    main()
