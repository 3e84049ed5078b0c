"""What only the container back end has: an engine, with a config of its own, that may be far away or gone."""

import json
import os
import signal
from pathlib import Path

import pytest

from agentguard import Sandbox

from support import agents, engines, registry
from support.backends import CONTAINERS, on
from support.checkpoints import delete_everything_and_rewind
from support.model import DONE, Model
from support.runners import is_alive, kill, kill_daemon, runner_pid
from support.user import processes_with, wait_for, write

pytestmark = pytest.mark.timeout(900)

PATIENCE = 150
# It ignores the signals that it can, and keeps sending those that nothing can ignore to all that it sees.
STUBBORN = """
    echo kept > work; trap '' TERM HUP INT PIPE; sleep 6002 & echo ready
    while :; do kill -STOP 1; kill -KILL 1; kill -STOP -1 || :; sleep 1; done
"""


def background(user, script, *flags):
    user.ag("run", "-d", "--name=t", *flags, "--", "sh", "-ec", script)
    wait_for(lambda: "ready" in user.ag("logs", "t").stdout, PATIENCE)


def ended(user):
    wait_for(lambda: user.show("t")["state"] in ("finished", "failed"), PATIENCE)
    return user.show("t")


def refused(user, *words):
    return user.ag(*words, status=125).stderr


@on(["podman"], quick=["podman"])
def test_the_engines_config_adds_nothing_in_silence(user, backend):
    engine, private = user.engine, write(user.place / "private/file", "private")
    own = engine.config.read_text()
    user.env["https_proxy"] = "http://name:password@127.0.0.1:1"
    widening = 'default_capabilities = ["NET_RAW"]\nenv = ["LEAK=1"]\nenv_host = true\nnetns = "host"\npidns = "host"'
    write(engine.config, f'{own}[containers]\n{widening}\nlog_driver = "k8s-file"\nipcns = "host"\n')
    background(user, "grep -E '^(CapBnd|NoNewPrivs)' /proc/self/status; unshare -U true || echo ready; sleep 6000")
    assert user.ag("logs", "t").stdout.split()[:4] == ["CapBnd:", "0" * 16, "NoNewPrivs:", "1"]
    (found,) = json.loads(engine.call("inspect", *engine.containers()))
    assert (found["HostConfig"]["NetworkMode"], found["HostConfig"]["LogConfig"]["Type"]) == ("none", "none")
    assert not [one for one in found["Config"]["Env"] if "LEAK" in one or "password" in one]
    task = user.show("t")
    assert (task["limits"]["pids"]["hard"], task["limits"]["disk"]["hard"]) == (True, False)
    assert task["limits"]["memory"]["hard"] != any("limits.memory is sampled" in one for one in task["notices"])
    assert len(engine.volumes()) == 5
    user.ag("rm", "--force", "t")

    # `inspect` does not list these.
    write(engine.config.with_name("mounts.conf"), f"{private.parent}:/leak\n")
    assert "It has a mount at /leak" in refused(user, "run", "cat", "/leak/file")
    wait_for(lambda: not engine.volumes())
    assert (engine.containers(), user.tasks()) == ([], [])


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ('volumes = ["/usr/share:/leak"]', "a mount at /leak"),
        ('devices = ["/dev/null:/dev/extra"]', "/dev/extra"),
    ],
)
@on(["podman"])
def test_a_mount_or_device_of_the_engines_config_is_refused(user, backend, setting, problem):
    write(user.engine.config, f"{user.engine.config.read_text()}[containers]\n{setting}\n")
    said = refused(user, "run", "true")
    assert problem in said and "containers.conf" in said


@on(["podman-service"])
def test_the_service_cannot_see_the_clients_files_and_needs_an_image(user, backend):
    engine, canary = user.engine, write(user.place / "canary", "here", 0o644)
    user.place.chmod(0o755)
    assert user.inside(f"cat {canary}", "--rm", f"--read={canary}") == "here"
    (image,) = (name for name in engine.images() if ":root-" in name)
    binding = "run", "--rm", "--network=none", "--mount"
    assert "ID=" in engine.call(*binding, "type=bind,src=/etc/os-release,dst=/f", image, "cat", "/f")
    for path in (canary, user.data):
        done = user.call("podman", *binding, f"type=bind,src={path},dst=/f", image, "true", status=125)
        assert f"{path}: no such file or directory" in done.stderr

    user.config('image = ""')
    said = refused(user, "run", "true")
    assert "does not see this machine's files" in said and "agentguard image pull" in said
    user.inside("true", "--rm", "--image=small")
    assert [name for name in engine.images() if ":root-" in name] == [image]
    wait_for(lambda: not engine.volumes())


@pytest.mark.parametrize("victim", ["runner", "client", "monitor and client"])
@on(CONTAINERS)
def test_nothing_outlives_a_kill_even_with_no_daemon(user, backend, victim):
    background(user, STUBBORN)
    processes, (name,) = user.engine.processes(), user.engine.names()
    victims = {"runner": [runner_pid(user)], "client": processes_with(f"ctrl-_\0{name}\0")}
    victims["monitor and client"] = [*processes_with(f'"{name}"'), *victims["client"]]
    kill_daemon(user)
    assert all(map(is_alive, processes[:2]))
    for pid in victims[victim]:
        kill(pid)
    wait_for(lambda: not any(map(is_alive, processes)) and not user.engine.containers(), PATIENCE)
    assert (ended(user)["ended_by"], user.git("show", "agentguard/t:work")) == ("crash", "kept")


@on(["podman-service"])
def test_a_hung_connection_ends_the_container_and_loses_nothing(user, backend):
    engine = user.engine
    user.config("container.timeout = '20s'")
    background(user, STUBBORN)
    processes = engine.processes()
    assert user.ag("wait", "--end", "--timeout=25s", "t", status=124)  # silence of the command's is not the transport's
    engine.signal(signal.SIGSTOP)
    wait_for(lambda: not any(map(is_alive, processes)), PATIENCE)
    task = ended(user)
    assert (task["state"], task["ended_by"]) == ("failed", "crash")
    assert "did not answer in 20 seconds" in task["error"]
    engine.signal(signal.SIGCONT)
    user.ag("stop", "t")
    assert (user.git("show", "agentguard/t:work"), engine.containers()) == ("kept", [])


@on(["podman-service"])
def test_a_task_stays_with_its_engine_and_one_out_of_reach_loses_nothing(user, backend):
    engine = user.engine
    user.task("echo remembered > ~/note")
    user.task("true", name="other")
    elsewhere = {"CONTAINER_HOST": f"unix://{user.place}/none.sock"}
    assert "none.sock" in user.ag("run", "true", env=elsewhere, status=125).stderr
    engine.stop()
    for command in (["resume", "t", "--", "true"], ["rm", "t"]):
        assert f"podman at unix://{engine.socket} cannot" in user.ag(*command, status=None).stderr
    user.ag("rm", "--force", "other")
    report = json.loads(user.ag("gc", "--json").stdout)
    assert ([one["name"] for one in report["kept"]], len(report["engine_errors"])) == (["t"], 1)

    engine.serve()
    user.ag("daemon", "restart")
    assert user.ag("resume", "t", "--", "sh", "-c", "cat ~/note", env=elsewhere).stdout == "remembered\n"
    assert len(engine.volumes()) == 5
    engine.call("volume", "rm", *(name for name in engine.volumes() if name.endswith("worktree")))
    assert "does not have the task's volume" in refused(user, "resume", "t", "--", "true")
    user.ag("rm", "t")
    assert engine.volumes() == []


@on(["podman"])
def test_gc_finds_leftovers_by_label_and_takes_nothing_else(user, backend):
    engine = user.engine
    user.task("touch work")
    (image,), own = engine.images(), engine.volumes()
    owner = engine.call("volume", "inspect", '--format={{index .Labels "agentguard.owner"}}', own[0]).strip()
    for name, whose in (("agentguard-left", owner), ("agentguard-of-another", "another")):
        engine.call("volume", "create", f"--label=agentguard.owner={whose}", name)
        engine.call("create", f"--label=agentguard.owner={whose}", f"--name={name}", image, "/none")
    for record in user.data.glob("containers/storage.*"):
        record.unlink()
    user.ag("gc")
    assert (set(engine.volumes()), engine.names()) == ({*own, "agentguard-of-another"}, ["agentguard-of-another"])
    user.ag("resume", "t", "--", "test", "-e", "work")
    engine.call("rm", "agentguard-of-another")
    user.ag("rm", "--force", "t")
    user.ag("gc")
    assert (engine.volumes(), engine.images()) == (["agentguard-of-another"], [])


@on(["podman"])
def test_what_an_earlier_run_has_planted_neither_redirects_nor_blocks_a_mount(user, backend):
    tool = write(user.home / 'odd,"dir/bin/tool', "#!/bin/sh\necho from the host\n", 0o755)
    user.task("ln -s /.agentguard/runtime ~/'odd,\"dir'; mkdir -m 0 ~/closed")
    user.add_to_path(tool.parent, write(user.home / "closed/bin/other", "", 0o755).parent)
    said = user.ag("resume", "t", "--", "sh", "-ec", "tool; test ! -e /.agentguard/runtime/bin/tool; cd ~/o*r; >a")
    assert said.stdout == "from the host\n"


@on(CONTAINERS)
def test_doctor_and_the_self_test(user, backend):
    checks = [one for one in json.loads(user.ag("doctor", "--json").stdout)["checks"] if one["name"] == "container"]
    assert (checks[0]["status"], "podman, rootless" in checks[0]["detail"]) == ("ok", True)
    report = json.loads(user.ag("doctor", "--self-test", "--backend=container", "--json").stdout)
    assert {one["status"] for one in report["checks"]} == {"ok"}
    wait_for(lambda: not user.engine.volumes())


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("kind", ["docker", "docker-with-podman", "podman-with-runsc"])
def test_other_engines_and_runtimes(user, small_root, network, kind):
    with engines.chosen(user, kind, small_root) as engine:
        network()
        write(user.home / ".docker/config.json", json.dumps({"proxies": {"default": {"httpProxy": "http://a:b@c"}}}))
        shown = write(user.home / "shown", "shown\n")
        script = f"""
            cat {shown}; id -u; grep ^CapBnd /proc/self/status; if touch /new {shown}; then exit 1; fi
            curl -fsS https://api.example.test/; uname -r; touch work; cat > data
        """
        data = bytes(range(256)) * 3000
        done = user.ag("run", "--name=t", f"--read={shown}", "sh", "-ec", script, input=data)
        said = done.stdout.decode().splitlines()
        assert said[:4] == ["shown", user.sh("id -u"), f"CapBnd:\t{'0' * 16}", "hello from the server"]
        assert (said[4] != user.sh("uname -r")) == ("runsc" in user.show("t")["enforced"]) == kind.endswith("runsc")
        assert user.call("git", "show", "agentguard/t:data", input=b"").stdout == data

        user.ag("resume", "-d", "t", "--", "sh", "-c", "touch more; echo ready; sleep 6000")
        wait_for(lambda: "ready" in user.ag("logs", "t").stdout, PATIENCE)
        kill(runner_pid(user))
        assert (ended(user)["ended_by"], "more" in user.files_on("agentguard/t")) == ("crash", True)
        user.ag("rm", "--force", "t")
        assert (engine.containers(), engine.volumes()) == ([], [])


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("kind", ["podman", "docker"])
def test_a_volume_takes_neither_files_nor_an_owner_from_the_image(user, kind):
    root = registry.busybox_root(user.place / "root")
    for folder in (Path("/tmp"), user.repo):
        write(root / folder.relative_to("/") / "of-the-image", "")
    registry.install(user, root, "dev")
    script = "ls -A /tmp; git status --porcelain; touch /tmp/a work; rm /tmp/a; stat -c %a /tmp"
    with engines.chosen(user, kind, None):
        for command in (["run", "--name=t", "--image=dev"], ["resume", "t"]):
            assert user.ag(*command, "--", "sh", "-ec", f"{script}; rm work").stdout == "1777\n"


@on(["podman"])
def test_claude_code_works_with_the_hosts_tools(user, backend, serve, certificates):
    agents.install(user, agents.CLAUDE, serve(Model(agents.COMMIT), certificates), certificates)
    assert DONE in user.ag("run", "--name=t", "--backend=container", "claude", "-p", "Do the work").stdout
    assert user.git("show", "agentguard/t:work.txt") == "by the agent"


@on(["podman"])
def test_checkpoints_and_the_sdk(user, backend, monkeypatch):
    delete_everything_and_rewind(user)
    monkeypatch.setattr(os, "environ", user.env)
    with Sandbox(backend="container") as box:
        assert box.run_python("import os; print(os.path.exists('/run/.containerenv'))").stdout == "True\n"
