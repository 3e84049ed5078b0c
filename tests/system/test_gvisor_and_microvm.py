"""What only gVisor and the microVM have: their needs, their failures, their own jails, and the warm pool."""

import asyncio
import json
import os
import random
import shlex
import signal
import time
from pathlib import Path

import pytest

from agentguard.errors import AgentGuardError
from agentguard.sandbox.jail.backend import JailBackend
from agentguard.sandbox.microvm import vm, vmm
from agentguard.sandbox.spec import HostPaths

from support import hosts
from support.backends import VMS, choose, on, vmms
from support.user import SYSTEM_PATH, command_lines, need, wait_for, write

pytestmark = pytest.mark.timeout(600)

PATIENCE = 200


def refusal(user, *flags):
    """Nothing ran, in this back end or in a weaker one."""
    done = user.ag("run", *flags, "echo", "ran", status=125)
    assert (done.stdout, "Fix: " in done.stderr) == ("", True)
    user.assert_nothing_left()
    return done.stderr


def doctor(user, name, status=0):
    report = json.loads(user.ag("doctor", "--json", status=status).stdout)
    return next(check for check in report["checks"] if check["name"] == name)


def stand_in(user, name, script):
    user.add_to_path(write(user.home / "bin" / name, f"#!/bin/sh\n{script}\n", 0o755).parent)


def without(user, *programs):
    empty = write(user.place / "empty", "")
    covers = (word for name in programs for word in ("--bind", empty, os.path.realpath(need(name))))
    hosts.start_daemon(user, hosts.with_root(*covers))


def test_a_missing_program_is_named_and_nothing_weaker_is_taken(user):
    without(user, "runsc", "qemu-system-x86_64")
    user.config("microvm.vmm = 'qemu'")
    for flag in ("--backend=gvisor", "--profile=hardened"):
        assert "needs runsc, which is not installed" in refusal(user, flag)
    for flag in ("--backend=microvm", "--profile=critical"):
        assert "apt install qemu-system-x86" in refusal(user, flag)
    assert "fixes backend" in refusal(user, "--profile=critical", "--backend=gvisor")
    assert doctor(user, "gvisor")["status"] == "missing"
    user.config("backend = 'gvisor'")
    assert doctor(user, "gvisor", status=1)["status"] == "failed"


@pytest.mark.slow
def test_the_hardened_profile_runs_under_gvisor_and_doctor_knows_an_old_one(user):
    need("runsc", SYSTEM_PATH)
    assert "gvisor" in user.task("true", "--profile=hardened")["enforced"]
    is_old = "systrap" not in user.sh(f"{need('runsc')} flags 2>&1")
    check = doctor(user, "gvisor")
    assert (check["status"], "too old" in check["detail"]) == ("warning" if is_old else "ok", is_old)


def test_a_runsc_that_fails_is_quoted_and_one_in_the_repository_is_never_run(user):
    stand_in(user, "runsc", "echo runsc version 1")
    assert "is not a runsc from" in refusal(user, "--backend=gvisor")
    stand_in(user, "runsc", f'test $# = 1 && exec {need("runsc")} "$@"; printf "no\\033[2Jway" >&2; exit 1')
    said = refusal(user, "--backend=gvisor")
    assert ("gVisor did not start" in said, "way" in said, "\033" in said) == (True, True, False)
    (user.home / "bin").rename(user.repo / "bin")
    user.add_to_path(user.repo / "bin")
    assert user.inside("echo ran", "--backend=gvisor") == "ran"


@pytest.mark.parametrize(
    ("mode", "says"), [(None, "Switch virtualization on"), (0, "usermod -aG kvm"), (0o666, "Inappropriate ioctl")]
)
def test_kvm_that_is_missing_unreadable_or_no_kvm_is_named_and_not_emulated(user, mode, says):
    need("qemu-system-x86_64")
    device = []
    if mode is not None:
        write(user.place / "kvm", "").chmod(mode)
        device = ["--bind", user.place / "kvm", "/dev/kvm"]
    hosts.start_daemon(user, hosts.with_root("--dev", "/dev", *device, without=["/dev"]))
    said = refusal(user, "--backend=microvm")
    assert ("/dev/kvm" in said, says in said) == (True, True), said


def test_a_missing_image_gives_the_command_that_makes_it(image, user):
    choose(user, "qemu")
    user.config("microvm.image = 'other'")
    assert "Fix: agentguard image build --name other" in refusal(user)
    user.config("")
    choose(user, "qemu", image)
    next(user.data.glob("images/default/root-*")).unlink()
    assert f"Fix: agentguard image build --from {image.root} --kernel {image.kernel}" in refusal(user)


def test_a_vmm_that_ends_or_reports_a_broken_kvm_fails_at_once(image, user):
    choose(user, "qemu", image)
    stand_in(user, "qemu-system-x86_64", "echo 'KVM internal error. Suberror: 1'; exec sleep 6000")
    assert "KVM is broken" in refusal(user)
    stand_in(user, "qemu-system-x86_64", "echo no such machine; exit 1")
    assert "no such machine" in refusal(user)


def test_a_console_that_comes_a_byte_at_a_time_is_quoted_to_its_end(image, user):
    choose(user, "qemu", image)
    serial = f"""
import os, socket, time
wire = socket.create_server("{vmm.OWN}/wire.sock", family=socket.AF_UNIX).accept()
for byte in b"Kernel panic" + b"." * 200 + b"the reason":
    os.write(1, bytes([byte]))
    time.sleep(0.002)
"""
    stand_in(user, "qemu-system-x86_64", f"exec /usr/bin/python3 -c {shlex.quote(serial)}")
    assert "the reason" in refusal(user)


def test_a_vm_whose_guest_never_answers_has_not_started(place, monkeypatch):
    silent, empty = write(place / "bin/qemu", "#!/bin/sh\nexec sleep 6000\n", 0o755), str(write(place / "empty", ""))
    spec = vmm.Spec(vmm.Vmm("qemu", str(silent), emulated=True), empty, empty, empty, 1, 256 << 20, 64 << 20)
    monkeypatch.setattr(vm, "EMULATED_BOOT_SECONDS", 0.1)

    async def boot():
        jails = JailBackend()
        try:
            await vm.boot(spec, str(place / "machine"), HostPaths(), jails)
        finally:
            await jails.close()

    with pytest.raises(AgentGuardError, match="its guest did not answer"):
        asyncio.run(boot())


@on(VMS)
@pytest.mark.slow
def test_a_panic_is_quoted(user, backend):
    (initramfs,) = user.data.glob("images/default/kernel-*/initramfs-*")
    initramfs.unlink()
    initramfs.write_bytes(bytes(512))
    said = refusal(user)
    assert ("kernel panicked" in said, "Unable to mount root fs" in said) == (True, True), said


def spares(user):
    return (user.data / "daemon.log").read_text().count("a spare microVM is ready")


def opened(pid):
    """The files that a VMM has open, and whether each is for writing."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        if (path := os.readlink(link)).startswith("/"):
            found[path] = bool(link.lstat().st_mode & 0o200)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("kind", VMS)
def test_a_spare_vm_is_jailed_and_serves_one_task(image, user, kind):
    choose(user, kind, image, pool=1)
    script = "cat /proc/sys/kernel/random/boot_id; ls -A ~ /tmp | grep -c mark || :; touch ~/mark /tmp/mark work"
    first = user.inside(script).split()
    wait_for(lambda: spares(user), PATIENCE)
    (spare,) = vmms(user)

    root = Path(f"/proc/{spare}/root")
    assert ((root / "usr").exists(), (root / str(user.home)[1:]).exists()) == (True, False)
    assert (root / "dev/kvm").exists() == (kind != "qemu")
    assert os.readlink(f"/proc/{spare}/ns/net") != os.readlink("/proc/self/ns/net")
    assert "Seccomp:\t2" in Path(f"/proc/{spare}/status").read_text()
    assert (opened(spare)[vmm.ROOT], opened(spare)[vmm.DISK]) == (False, True)

    choose(user, kind, pool=0)
    user.ag(
        "run", "-d", "--name=t", "sh", "-ec", f"{script}; grep : /proc/net/dev | cut -d: -f1; echo ready; sleep 6000"
    )
    assert vmms(user) == [spare]
    wait_for(lambda: "ready" in user.ag("logs", "t").stdout, PATIENCE)
    boot, *second = user.ag("logs", "t").stdout.split()
    assert (boot != first[0], second) == (True, ["0", "lo", "ready"])
    user.ag("stop", "t")
    assert (vmms(user), list(user.data.glob("pool/*")), "work" in user.files_on("agentguard/t")) == ([], [], True)
    (disk,) = user.data.glob("tasks/t.*/sandbox/machine/disk")
    assert disk.stat().st_blocks * 512 < disk.stat().st_size / 50


@pytest.mark.slow
def test_a_spare_that_has_died_is_passed_over_and_one_that_is_not_needed_expires(image, user):
    choose(user, "qemu", image, pool=1)
    user.task("true", name="one")
    wait_for(lambda: spares(user), PATIENCE)
    os.kill(vmms(user)[0], signal.SIGKILL)
    wait_for(lambda: not vmms(user))
    user.config("microvm.pool_ttl = '30s'")
    user.task("touch work", name="two")
    wait_for(lambda: vmms(user))
    wait_for(lambda: not vmms(user) and not list(user.data.glob("pool/*")), PATIENCE)
    assert user.ag("resume", "two", "--", "ls", "work").stdout == "work\n"


@pytest.mark.slow
@on(VMS)
def test_doctor_boots_a_vm_and_the_critical_profile_shows_it_nothing_more(user, backend):
    assert doctor(user, "microvm")["status"] == ("warning" if backend == "qemu" else "ok")
    shown = write(user.home / "shared/file", "shown")
    user.config(f"filesystem.read = ['~/shared']\nmicrovm.emulate = {json.dumps(backend == 'qemu')}")
    assert backend in user.task(f"test ! -e {shown}", "--profile=critical")["enforced"]


@pytest.mark.slow
@on(VMS)
def test_copies_follow_the_host_at_each_start(user, backend):
    shared = user.home / "shared"
    for name in ("changed", "removed", "folder/inner", os.fsdecode(b"odd \xff\nname")):
        write(shared / name, "old")
    for number in range(2500):
        write(shared / f"many/{number}", str(number))
    user.config("filesystem.read = ['~/shared']")
    user.task("test $(cat ~/shared/many/* | wc -c) = 8890")
    write(shared / "changed", "new")
    (shared / "removed").unlink()
    (shared / "folder").rename(shared / "moved")
    write(shared / "folder", "file")
    script = "cd ~/shared; cat changed folder moved/inner odd*; test ! -e removed"
    assert user.ag("resume", "t", "--", "sh", "-ec", script).stdout == "newfileoldold"


@pytest.mark.slow
@on(VMS)
def test_work_that_was_never_synced_reaches_the_disk_by_itself(user, backend):
    user.ag("run", "-d", "--name=t", "sh", "-ec", "echo unsynced > work; sleep 10; echo ready; sleep 6000")
    wait_for(lambda: "ready" in user.ag("logs", "t").stdout, PATIENCE)
    os.kill(vmms(user)[0], signal.SIGKILL)
    wait_for(lambda: user.show("t")["state"] == "finished", PATIENCE)
    assert user.git("show", "agentguard/t:work") == "unsynced"


@pytest.mark.slow
@on(VMS)
@pytest.mark.parametrize("seed", range(4))
def test_a_vm_that_is_killed_as_it_commits_leaves_a_whole_history(user, backend, seed):
    step = "echo $n > file$n; git add -A; git commit -qm $n"
    script = f"for n in $(seq 9999); do {step}; test $n != 3 || {{ sync; echo ready; }}; done"
    user.ag("run", "-d", "--name=t", "sh", "-ec", script)
    wait_for(lambda: "ready" in user.ag("logs", "t").stdout, PATIENCE)
    time.sleep(random.Random(seed).uniform(0, 4))
    os.kill(vmms(user)[0], signal.SIGKILL)
    wait_for(lambda: user.show("t")["state"] in ("finished", "failed"), PATIENCE)
    assert (user.show("t")["error"], user.show("t")["left"]) == (None, [])
    subjects = user.git("log", "--reverse", "--format=%s", "main..agentguard/t").splitlines()
    numbers = [int(subject) for subject in subjects if subject.isdigit()]
    assert numbers == list(range(1, max(len(numbers), 3) + 1))
    assert all(user.git("show", f"agentguard/t:file{number}") == str(number) for number in numbers)


def test_runsc_has_only_the_tasks_files(user):
    need("runsc", SYSTEM_PATH)
    user.background("echo ready; sleep 6000", "--backend=gvisor")
    private = str(write(user.home / "notes.txt", "private"))[1:]
    commands = command_lines(user.daemon_pid())
    runsc = next(pid for pid, command in commands.items() if b"--bundle" in command)
    root = Path(f"/proc/{runsc}/root")
    assert (root / "bundle/rootfs" / str(user.repo)[1:] / "README").exists()
    assert ((root / private).exists(), (root / "bundle/rootfs" / private).exists()) == (False, False)
    assert os.readlink(f"/proc/{runsc}/ns/net") != os.readlink("/proc/self/ns/net")
