"""`--gpu`, with stand-ins for the device nodes."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from agentguard.daemon.api.dbus import options
from agentguard.protocol.control import Caller
from agentguard.sdk.options import request_for
from agentguard.sdk.tasks import operations

from support import gpus, hosts
from support import registry as images
from support.user import need, write

NVIDIA = ("nvidia0", "nvidiactl", "nvidia-uvm")
PROBE = """
import fcntl, glob, json, os, resource, struct, termios, threading
def rows(node):
    return struct.unpack("4H", fcntl.ioctl(os.open(node, os.O_RDWR | os.O_NOCTTY), termios.TIOCGWINSZ, bytes(8)))[0]
def name_thread():
    with open(f"/proc/{os.getpid()}/task/{threading.get_native_id()}/comm", "r+") as file:
        file.write("cuda-EvtHandlr"), file.seek(0), named.append(file.read().strip())
named = []
(thread := threading.Thread(target=name_thread)).start(), thread.join(), os.memfd_create("cuda")
nodes = [one for pattern in ("nvidia*", "nvidia-caps/*", "dri/*", "kfd", "dxg") for one in glob.glob(f"/dev/{pattern}")]
files = [f"{top}/{name}" for top, _, names in os.walk("/sys") for name in names]
print(json.dumps({
    "nodes": {node: rows(node) for node in nodes if not os.path.isdir(node)},
    "sys": sorted(open(path).read().strip() for path in files if "/net/lo/" not in path),
    "by name": [os.path.exists(path) for path in (
        "/sys/dev/char/226:128/device/vendor", "/sys/class/drm/renderD128/device/vendor",
        "/sys/bus/pci/devices/0000:01:00.0/vendor", "/sys/class/kfd/kfd/topology/nodes/1/gpu_id",
    )],
    "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
    "thread": named,
    "limits": [resource.getrlimit(one) for one in (resource.RLIMIT_AS, resource.RLIMIT_MEMLOCK)],
}))
"""
FIND = """
import json, os
from agentguard.errors import AgentGuardError
from agentguard.sandbox.mounts import gpu, gpu_libraries
from agentguard.util.search_path import SearchPath
try:
    found = gpu.find(programs := SearchPath(os.environ))
except AgentGuardError as error:
    print(json.dumps({"error": f"{error.message} {error.fix}"}))
else:
    driver = gpu_libraries.find(found.nodes, programs)
    left_out = {one.what: one.fix for one in (*found.left_out, *driver.left_out)}
    print(json.dumps({"nodes": found.nodes, "left_out": left_out, "mounts": [one.path for one in driver.mounts]}))
"""


@pytest.fixture
def machine(user):
    with contextlib.closing(gpus.GpuMachine(user.place)) as made:
        made.changes += ["--ro-bind", write(user.place / "ld.so.cache", ""), "/etc/ld.so.cache"]
        yield made


def find(user, machine):
    return json.loads(user.call(*machine.prefix, sys.executable, "-c", FIND).stdout)


def install_driver(user, machine):
    """Give the machine a real loader's cache, with a library of the system's under the name of libcuda."""
    ldconfig = need("ldconfig", "/sbin:/usr/sbin")
    small = next(Path("/usr/lib").glob("*-linux-gnu/libutil.so.1")).read_bytes()
    for name in ("libcuda.so.1", "libelse.so.1"):
        write(user.place / f"driver/{name}.550", small.replace(b"libutil.so.1", name.encode()))
    config = write(user.place / "ld.so.conf", str(user.place / "driver"))
    user.call(ldconfig, "-n", user.place / "driver")
    user.call(ldconfig, "-X", "-f", config, "-C", user.place / "ld.so.cache")
    user.add_to_path(write(user.place / "bin/nvidia-smi", "#!/bin/sh\necho smi\n", 0o755).parent)


def test_only_the_users_own_word_shows_the_gpus_and_then_they_answer(user, machine):
    machine.add(*NVIDIA, "nvidia-caps/nvidia-cap2", "kfd", "dri/renderD128", "dxg")
    wanted = dict.fromkeys(machine.nodes, gpus.ROWS)
    machine.add("dri/card0")
    machine.add("nvidia-caps/nvidia-cap1", mode=0o600)
    machine.add_sysfs()
    install_driver(user, machine)
    hosts.start_daemon(user, machine.prefix)
    user.env["CUDA_VISIBLE_DEVICES"] = "1"
    write(user.repo / ".agentguard.toml", 'gpu = true\nenv.set.A = "b"')
    assert "gpu" not in user.ag("trust", "--yes").stdout

    without = user.ag("run", "--name=plain", "python3", "-c", PROBE)
    seen = json.loads(without.stdout)
    assert (seen["nodes"], seen["sys"], seen["visible"]) == ({}, [], None)
    assert "asks for a GPU, which only you can give" in without.stderr

    done = user.ag("run", "--gpu", "--name=t", "python3", "-c", PROBE)
    seen = json.loads(done.stdout)
    assert (seen["nodes"], seen["visible"], seen["thread"]) == (wanted, "1", ["cuda-EvtHandlr"])
    assert seen["sys"] == ["0x10de", "226:128", "4711", "live", "the card's memory"]
    assert seen["by name"] == [True] * 4
    assert seen["limits"] == json.loads(user.call(*machine.prefix, "python3", "-c", PROBE).stdout)["limits"]
    assert "can call the GPU's kernel driver" in done.stderr
    assert "only you can give" not in done.stderr
    assert set(user.show("t")["gpu"]) == set(user.audit("t", "start")[0]["gpu"]) == set(wanted)
    assert "landlock" in user.show("t")["enforced"]
    assert "/dev/nvidia0" in user.ag("show", "t").stdout
    assert "GPU /dev/nvidia0" in user.ag("audit", "show", "t").stdout

    images.install(user, images.busybox_root(user.place / "root", "git"), "dev", env={"LD_LIBRARY_PATH": "/own"})
    script = 'stty size </dev/nvidia0; nvidia-smi; echo $LD_LIBRARY_PATH; cd "${LD_LIBRARY_PATH%:*}"; grep -l ELF *'
    said = user.inside(script, "--gpu", "--image=dev").split("\n")
    assert said[0].startswith(str(gpus.ROWS))
    assert said[1:] == ["smi", "/run/agentguard/gpu/lib:/own", "libcuda.so", "libcuda.so.1"]

    refused = user.ag("run", "--gpu", "--backend=gvisor", "true", status=125).stderr
    assert "the gvisor back end cannot give a task a GPU" in refused
    assert "--backend jail" in refused


def test_a_machine_with_no_gpu_that_the_user_may_open_says_why(user, machine):
    machine.add("dri/card0", "kfd")
    assert "this machine has none" in find(user, machine)["error"]
    machine.add("dri/renderD128", mode=0o060)
    assert "/dev/dri/renderD128: agentguard's daemon may not open it" in find(user, machine)["error"]
    machine.add("dri/renderD129")
    found = find(user, machine)
    assert (found["nodes"], list(found["left_out"])) == (["/dev/dri/renderD129", "/dev/kfd"], ["/dev/dri/renderD128"])


def test_nvidias_missing_nodes_are_made_or_else_named(user, machine):
    write(user.place / "proc/nvidia/gpus" / gpus.PCI / "information", "Model: \t\t A card\nDevice Minor: \t 0\n")
    machine.changes += ["--bind", user.place / "proc", "/proc/driver"]
    asked = user.place / "asked"
    user.add_to_path((program := write(user.place / "bin/nvidia-modprobe", "#!/bin/sh\nexit 1\n", 0o755)).parent)
    assert "sudo nvidia-modprobe -c 0" in find(user, machine)["error"]
    machine.add("nvidia0", "nvidiactl")
    assert find(user, machine)["left_out"] == {
        "/dev/nvidia-uvm": "sudo nvidia-modprobe -u -c 0",
        "NVIDIA's libraries": "install them, or use --image none",
    }
    program.write_text(f"#!/bin/sh\necho $@ >> {asked}\n/bin/ln -s /dev/zero /dev/nvidia-uvm\n")
    assert (find(user, machine)["nodes"], asked.read_text()) == ([f"/dev/{name}" for name in NVIDIA], "-u -c 0\n")


@pytest.mark.slow
def test_wsls_driver_comes_into_an_image_at_its_own_path(user, machine):
    machine.add("dxg")
    write(user.place / "wsl/lib/nvidia-smi", "#!/bin/sh\ncat /usr/lib/wsl/drivers/store\n", 0o755)
    write(user.place / "wsl/drivers/store", "of Windows")
    machine.changes += ["--tmpfs", "/usr/lib", "--ro-bind", user.place / "wsl", "/usr/lib/wsl"]
    for path in (f"/usr/lib/{name}" for name in os.listdir("/usr/lib") if name != "wsl"):
        machine.changes += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
    hosts.start_daemon(user, machine.prefix)
    images.install(user, images.busybox_root(user.place / "root", "git"), "dev")
    assert user.inside("test -c /dev/dxg; nvidia-smi", "--gpu", "--image=dev") == "of Windows"
    assert user.inside("test -c /dev/dxg; /usr/lib/wsl/lib/nvidia-smi", "--gpu") == "of Windows"


@pytest.mark.parametrize("started_by", ["root"])
def test_a_task_of_roots_keeps_its_groups_and_cannot_map_the_cards_memory(user, machine):
    """The node is another user's, and the jail has no capability, so only the group can open it."""
    machine.add("dri/renderD128", mode=0o060)
    machine.add_sysfs()
    os.chown(machine.nodes["/dev/dri/renderD128"], 4711, 4712)
    for groups, status in (("4712", 0), ("4713", 1)):
        hosts.start_daemon(user, ["setpriv", "--groups", groups, *machine.prefix])
        done = user.ag("run", "--gpu", "python3", "-c", PROBE, status=status)
        if status:
            assert "Permission denied: '/dev/dri/renderD128'" in done.stderr
        else:
            assert json.loads(done.stdout)["sys"] == ["0x10de", "226:128", "4711", "live"]
        user.ag("daemon", "stop")


def test_every_way_to_start_a_task_has_the_option():
    caller = Caller(cwd="/", env={})
    assert "gpu" in options.OF_START
    assert options.request(caller, ["true"], {"gpu": True}).policy == {"gpu": True}
    assert request_for(None, {"gpu": True})["policy"]["gpu"] is True
    assert "gpu" not in request_for(None, {})["policy"]
    assert "gpu" in operations.StartOptions.__annotations__
