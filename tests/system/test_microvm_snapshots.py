"""VMs that start from a snapshot: what they must not share, and what happens to a snapshot that is of no use."""

import asyncio
import errno
import os
import re
import signal
import subprocess
import time
import zlib
from pathlib import Path

import pytest

from agentguard.sandbox.jail.backend import JailBackend
from agentguard.sandbox.microvm import initramfs, snapshots, vmm
from agentguard.sandbox.spec import HostPaths
from agentguard.sandbox.transport import python_bundle

from support.backends import VMS, choose, vmms
from support.user import need, secret, wait_for, write

pytestmark = pytest.mark.timeout(900)

PATIENCE = 300
BLOCK = 1 << 20
MADE, RESTORED = "snapshot is ready", "started from its snapshot"
# The time, then numbers of the kernel, of a new program's address layout and of its hash seed.
FACTS = """
import os, socket, time
print(time.time(), open("/proc/sys/kernel/random/boot_id").read(), os.urandom(16).hex(), id(socket), hash("seed"))
"""
# In place of /init. It prints a random number just before the supervisor first reseeds the kernel, and one just after.
PROBE = """#!{} {}
import fcntl, os, time
from agentguard.guest.supervisor import microvm_init, snapshot

def announce(real=snapshot.announce):
    time.sleep(2 * time.monotonic())  # by itself the kernel reseeds after half of its uptime
    with open("/dev/random", "wb") as random:
        fcntl.ioctl(random, snapshot._RNDRESEEDCRNG)
    real()

def reseed(request, real=snapshot.reseed_and_set_clock):
    before = os.urandom(16).hex()
    real(request)
    print("drawn", before, os.urandom(16).hex(), "end", flush=True)

snapshot.announce, snapshot.reseed_and_set_clock = announce, reseed
microvm_init.main()
""".format(*python_bundle.COMMAND)


def logged(user, text):
    return (user.data / "daemon.log").read_text().count(text)


def wait_for_snapshot(user, count=1):
    wait_for(lambda: logged(user, MADE) == count or logged(user, "no snapshot"), PATIENCE)
    assert logged(user, MADE) == count, (user.data / "daemon.log").read_text()
    (state,) = user.data.glob("snapshots/*/state")
    return state


def small_spec(image):
    qemu = vmm.Vmm("qemu", need("qemu-system-x86_64"), emulated=True)
    patterns = ("kernel-*/vmlinuz", "kernel-*/initramfs-*", "root-*")
    files = (str(next(image.data.glob(f"images/default/{pattern}"))) for pattern in patterns)
    return vmm.Spec(qemu, *files, 1, 256 << 20, 64 << 20, may_restore=True)


def start_from_one_snapshot(place, spec, count, until=b""):
    """Make a snapshot, and return the console of each VM that has started from it, once that shows `until`."""

    async def start():
        store, consoles = snapshots.Snapshots(str(place), jails := JailBackend()), []
        try:
            store.make_later(spec, HostPaths())
            for number in range(count):
                machine = await store.start_spare(spec, str(place / f"machine{number}"), HostPaths())
                assert machine.spec.restored_from
                while until not in machine.program.output:
                    await vmm.pause()
                consoles.append(machine.program.output.decode())
                await machine.destroy()
        finally:
            await jails.close()
        return consoles

    return asyncio.run(start())


def test_a_guest_goes_on_from_its_snapshot_and_mounts_another_disk(image, place):
    start_from_one_snapshot(place, small_spec(image), 1)
    assert [path.name for path in place.glob("snapshots/*/*")] == ["state"]
    superblock = subprocess.check_output([need("dumpe2fs", "/usr/sbin:/sbin"), "-h", place / "machine0/disk"])
    assert re.search(rb"Mount count: +1\n", superblock)


@pytest.mark.slow
def test_only_the_reseed_keeps_two_vms_from_drawing_the_same_numbers(image, place):
    spec = small_spec(image)
    probe = initramfs._record("init", 0o100755, PROBE.encode()) + initramfs._record("TRAILER!!!", 0)
    spec = spec._replace(initramfs=str(write(place / "initramfs", Path(spec.initramfs).read_bytes() + probe)))
    consoles = start_from_one_snapshot(place, spec, 2, until=b" end")
    before, after = zip(*(re.search(r"drawn (\w+) (\w+)", console).groups() for console in consoles), strict=True)
    assert (len(set(before)), len(set(after))) == (1, 2)


def content_of(folder, absent):
    """Hash each block of a snapshot that is not zeros, and check that `absent` is in none.

    Holes are passed over, and count as zeros: on tmpfs, reading one through a mapping fills it.
    """
    hashes = {}
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            while (offset := next_data(file)) is not None:
                file.seek(offset := offset // BLOCK * BLOCK)
                data = file.read(BLOCK)
                assert absent not in data
                if data != bytes(len(data)):
                    hashes[path.name, offset] = zlib.crc32(data)
    return hashes


def next_data(file):
    try:
        return file.seek(file.tell(), os.SEEK_DATA)
    except OSError as error:
        assert error.errno == errno.ENXIO


@pytest.mark.slow
@pytest.mark.parametrize("kind", VMS)
def test_tasks_from_one_snapshot_share_nothing_and_so_do_a_crashs_export_and_a_resume(image, user, kind):
    choose(user, kind, image, snapshot=True)
    user.commit({"facts.py": FACTS, "private": (private := secret())})
    script = "python3 -S facts.py; ls -A ~ /tmp | grep -c mark || :; cp private ~/mark; cp private /tmp/mark"
    assert snapshots.NOTICE not in user.task(script, name="booted")["notices"]
    folder = wait_for_snapshot(user).parent
    content = content_of(folder, private.encode())

    _, *first, marks = user.inside(script).split()
    began = time.time()
    script += "; echo 2 > two; sync; echo ready; sleep 6000"
    user.ag("run", "-d", "--name=t", "sh", "-ec", script)
    wait_for(lambda: "ready" in user.ag("logs", "t").stdout, PATIENCE)
    clock, *second, more_marks, _ = user.ag("logs", "t").stdout.split()
    assert (began < float(clock) < time.time(), marks, more_marks) == (True, "0", "0")
    assert [one == other for one, other in zip(first, second, strict=True)] == [False] * 4
    assert snapshots.NOTICE in user.show("t")["notices"]

    (monitor,) = vmms(user)
    os.chmod(folder / "state", 0o400)
    with pytest.raises(OSError) as refusal:
        os.chmod(f"/proc/{monitor}/root{vmm.SNAPSHOT}/state", 0o400)
    assert refusal.value.errno == (errno.ENOENT if kind == "qemu" else errno.EROFS)

    os.kill(monitor, signal.SIGKILL)
    wait_for(lambda: user.show("t")["state"] == "finished", PATIENCE)
    assert user.git("show", "agentguard/t:two") == "2"
    assert user.ag("resume", "t", "--", "sh", "-ec", "cat two ~/mark").stdout == f"2\n{private}"
    assert (logged(user, RESTORED), logged(user, "WARNING a microVM"), logged(user, MADE)) == (4, 0, 1)
    assert content_of(folder, private.encode()) == content


@pytest.mark.slow
@pytest.mark.parametrize("kind", VMS)
def test_a_damaged_snapshot_is_replaced_and_a_spare_starts_from_it_unless_that_is_off(image, user, kind):
    choose(user, kind, image, snapshot=True)
    user.config("limits = { memory = '256M', cpus = 1 }")
    user.inside("true")
    (state := wait_for_snapshot(user)).chmod(0o600)
    os.truncate(state, state.stat().st_size // 2)

    choose(user, kind, pool=1, snapshot=True)
    assert user.inside("echo booted") == "booted"
    assert logged(user, "did not start from its snapshot") == 1
    wait_for_snapshot(user, 2)
    wait_for(lambda: logged(user, "spare microVM is ready"), PATIENCE)
    assert logged(user, RESTORED) == 1

    choose(user, kind, snapshot=False)
    assert (snapshots.NOTICE in user.task("true")["notices"], logged(user, RESTORED)) == (False, 1)


@pytest.mark.parametrize("command", ["gc", "image rm"])
@pytest.mark.sample(1)
def test_snapshots_are_collected(user, command):
    state = write(user.data / "snapshots/key/state", "saved")
    (user.data / "images/default").mkdir(parents=True)
    user.ag("gc", "--dry-run")
    assert state.exists()
    user.ag(*command.split())
    assert not state.parent.exists()
