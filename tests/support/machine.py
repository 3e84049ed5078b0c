"""A whole machine in QEMU: systemd as process 1, cgroup v2, and a lingering user with a manager and a bus.

It is emulated, so it needs no privilege, and it has no network device. It sees this machine's /usr, the
checkout and its Python, read-only. All else is in its memory, or on the disks that it is given. Tests that
use it are slow ones:

    @pytest.fixture(scope="module")
    def machine():
        with booted() as machine:
            yield machine
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from support import debian, isolation
from support.user import SYSTEM_PATH, need, write

UID = 1000
HOME = "/home/ada"
REPO = f"{HOME}/project"

KERNELS = {"6.1": "bookworm", "6.12": "trixie"}  # and the Debian release that has each
FILE_SYSTEMS = ("ext4", "btrfs", "xfs", "ecryptfs")  # the last on top of ext4

# Those of "boot" are in the initramfs. The others are loaded when a test asks.
_MODULES = {
    "boot": ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"),
    "kvm": ("kvm-amd",),
    "disks": ("virtio_blk", "crc32c_generic", "aes_generic", "cbc", "ecb", *FILE_SYSTEMS),
}
_DISK_BYTES = 32 << 30  # of a sparse file. Spare worktrees need 5 GiB free.
_BOOT_SECONDS = 400
_CPU = "max,la57=off,erms=off,fsrm=off"  # without five-level paging and bytewise copies, which are slow to emulate
_ENV = {
    "HOME": HOME,
    "USER": "ada",
    "PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}",
    "LANG": "C.UTF-8",
    "XDG_RUNTIME_DIR": f"/run/user/{UID}",
    "DBUS_SESSION_BUS_ADDRESS": f"unix:path=/run/user/{UID}/bus",
}

# Output goes to files, so that a script can leave something running. That of a followed one is sent line by line.
_RUNNER = """
import glob, json, subprocess, tempfile
(device,) = glob.glob("/dev/vport*")
def send(value):
    answer = json.dumps(value).encode() + b"\\n"
    while answer:
        answer = answer[port.write(answer) :]
with open(device, "r+b", buffering=0) as port:
    for line in open(port.fileno(), "rb", closefd=False):
        job = json.loads(line) | {"stdin": subprocess.DEVNULL, "extra_groups": []}
        if job.pop("follow"):
            with subprocess.Popen(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", **job) as child:
                for text in child.stdout:
                    send(text)
            send([child.returncode, "", ""])
            continue
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            status = subprocess.call(stdout=out, stderr=err, **job)
            send([status, *((file.seek(0), file.read().decode(errors="replace"))[1] for file in (out, err))])
"""
_FILES = {
    "etc/passwd": f"root:x:0:0::/root:/bin/sh\nmessagebus:x:100:100::/:/bin/false\nada:x:{UID}:{UID}::{HOME}:/bin/sh\n",
    "etc/group": f"root:x:0:\ntty:x:5:\nmessagebus:x:100:\nsystemd-journal:x:101:\nada:x:{UID}:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/machine-id": "0123456789abcdef0123456789abcdef\n",
    "etc/pam.d/systemd-user": "account required pam_permit.so\nsession required pam_systemd.so\n",
    "etc/runner.py": _RUNNER,
    "etc/systemd/system/runner.service": (
        f"[Unit]\nWants=dbus.service systemd-logind.service user@{UID}.service\nAfter=user@{UID}.service\n"
        "[Service]\nExecStart=/usr/bin/python3 -IS /etc/runner.py\nOOMPolicy=continue\nStandardError=tty\n"
    ),
    "etc/systemd/system.conf": "[Manager]\nDefaultTimeoutStartSec=300\n",
    "var/lib/systemd/linger/ada": "",
    f"{HOME[1:]}/.gitconfig": "[user]\nname = Ada Tester\nemail = ada@example.test\n[init]\ndefaultBranch = main\n",
    f"{HOME[1:]}/.config/agentguard/profiles/standard.toml": '[network]\nunknown = "deny"\npresets = []\n',
    f"{REPO[1:]}/README": "hello\n",
}
# What would only cost time, or has no place in so bare a system.
_MASKED = (
    *("systemd-udevd.service", "systemd-udev-trigger.service", "systemd-sysusers.service", "ldconfig.service"),
    *("systemd-firstboot.service", "systemd-journal-catalog-update.service", "systemd-hwdb-update.service"),
    *("systemd-tmpfiles-setup.service", "systemd-tmpfiles-setup-dev.service", "systemd-binfmt.service"),
    *("systemd-modules-load.service", "systemd-random-seed.service", "systemd-sysctl.service", "modprobe@.service"),
)
_INIT = """#!/busybox sh
set -e
/busybox mkdir /bin /new
/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
mount -t tmpfs -o mode=755 root /new
cp -a /tree/. /new
cd /new
mkdir -p dev proc sys run root tmp var/tmp
chown -R 0:0 .
chown -R {uid}:{uid} .{home}
chmod 755 .
chmod 1777 tmp var/tmp
share() {{
    mkdir -p ".$2"
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 $1 ".$2"
}}
{shares}
exec switch_root /new /usr/lib/systemd/systemd --unit=runner.service
"""


def _kernel(release):
    """A directory with Debian's generic kernel: its image, and a directory for each group of modules."""

    def fill(suite, scratch, kept):
        suite.unpack([name for name in suite.dependencies("linux-image-amd64") if release in name], scratch)
        files = {path.name.split(".")[0]: path for path in scratch.rglob("*.ko*")}
        write(kept / "vmlinuz", next(scratch.rglob("vmlinuz-*")).read_bytes())
        for group, names in _MODULES.items():
            for number, (name, code) in enumerate(_in_loading_order(names, files, {}).items()):
                write(kept / f"{group}/{number:02}-{name}.ko", code)
                del files[name]  # "boot" has loaded it for the later groups

    return debian.cached(f"linux-{release}", KERNELS[release], fill)


def _in_loading_order(names, files, found):
    import lzma

    for name in names:
        if name in files and name not in found:  # otherwise it is built in
            code = files[name].read_bytes()
            code = lzma.decompress(code) if files[name].suffix == ".xz" else code
            _in_loading_order(re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","), files, found)
            found[name] = code
    return found


def _shared():
    wanted = {Path(path).resolve() for path in ("/usr", isolation.CHECKOUT, sys.prefix, sys.base_prefix)}
    wanted |= {Path("/etc/alternatives"), Path("/etc/ssl/certs")}
    return sorted(path for path in wanted if not wanted.intersection(path.parents))


def _initramfs(place, modules):
    root = place / "initramfs"
    shutil.copytree(modules, root / "modules")
    shutil.copy(need("busybox"), root / "busybox")
    shares = "\n".join(f"share s{number} {shlex.quote(str(path))}" for number, path in enumerate(_shared()))
    write(root / "init", _INIT.format(uid=UID, home=HOME, shares=shares), 0o755)
    for name, text in _FILES.items():
        write(root / "tree" / name, text)
    shutil.copy("/etc/ld.so.cache", root / "tree/etc")
    links = {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")}
    links |= {"etc/os-release": "../usr/lib/os-release", "var/run": "../run"}
    links |= {f"etc/systemd/system/{unit}": "/dev/null" for unit in _MASKED}
    for name, target in links.items():
        (root / "tree" / name).symlink_to(target)
    subprocess.run(f"find . | {need('cpio')} --quiet -o -H newc > ../initrd", shell=True, cwd=root, check=True)
    return place / "initrd"


def _disk(place, file_system):
    """Make an empty file system in a file, and give QEMU's options for it."""
    with (path := place / file_system).open("wb") as file:
        file.truncate(_DISK_BYTES)
    mkfs = need("mkfs.ext4" if file_system == "ecryptfs" else f"mkfs.{file_system}", f"{SYSTEM_PATH}:/usr/sbin:/sbin")
    subprocess.run([mkfs, "-q", path], check=True, capture_output=True)
    if os.geteuid() == 0:
        os.chown(path, isolation.TESTER, isolation.TESTER)
    return ["-drive", f"file={path},format=raw,if=virtio,cache=unsafe"]


class Machine:
    def __init__(self, port, console, kernel, disks):
        self._kernel = kernel
        self._disks = {name: f"/dev/vd{letter}" for name, letter in zip(disks, "abcd", strict=False)}
        self._port = port
        self._answers = port.makefile("rb")
        self._console = console

    def call(self, script, *, root=False, status=0, seconds=300, follow=None):
        """Run a shell script as the user, in a repository. `status=None` accepts any.

        With `follow`, that function gets each line of the output as it comes.
        Like a login shell, the script is outside the user manager's cgroups, and knows the way to the user's bus.
        """
        who = 0 if root else UID
        env = {"PATH": f"{SYSTEM_PATH}:/usr/sbin"} if root else _ENV
        argv = ["timeout", "--foreground", "-k5", str(seconds), "sh", "-ec", script]
        job = {"args": argv, "user": who, "group": who, "cwd": REPO, "env": env, "start_new_session": True}
        self._port.settimeout(seconds + 30)
        line = b""
        with contextlib.suppress(OSError):
            self._port.sendall(json.dumps(job | {"follow": bool(follow)}).encode() + b"\n")
            while (text := self._answers.readline()).startswith(b'"'):
                follow(json.loads(text))
            line = text
        assert line, f"the machine does not answer:\n{self._console.read_text(errors='replace')[-5000:]}"
        done = subprocess.CompletedProcess(script, *json.loads(line))
        assert status is None or done.returncode == status, f"{done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def _load_modules(self, group):
        self.call(
            f"for module in {shlex.quote(str(self._kernel / group))}/*; do busybox insmod $module; done", root=True
        )

    @contextlib.contextmanager
    def mounted(self, file_system, path):
        """Mount the disk with that file system, for all users to write to."""
        disk = self._disks[file_system]
        if self.call(f"test -b {disk}", status=None).returncode:
            self._load_modules("disks")
        mount = f"mount -t {file_system} {disk} {path}"
        if file_system == "ecryptfs":
            helper = shlex.quote(str(Path(__file__).with_name("mount_ecryptfs.py")))
            mount = f"mkdir -p /lower; mount -t ext4 {disk} /lower; python3 -I {helper} /lower {path}"
        self.call(f"{mount}; chmod 1777 {path}", root=True)
        yield
        self.call(f"umount --lazy {path}", root=True)

    def load_kvm(self):
        """The emulated processor has AMD's virtualization, so the user can run VMs in this one."""
        self._load_modules("kvm")
        self.call("chmod 666 /dev/kvm", root=True)

    def sh(self, script, **options):
        return self.call(script, **options).stdout.strip()

    def write(self, path, text, **options):
        path = shlex.quote(str(path))
        self.call(f'mkdir -p "$(dirname {path})"; printf %s {shlex.quote(text)} > {path}', **options)


@contextlib.contextmanager
def booted(megabytes=1536, cpus=1, *, kernel="6.1", disks=(), own_clock=False):
    """Call it outside `place`: the first boot writes the kernel into the checkout's .venv.

    `disks` names file systems. With `own_clock`, an instruction takes a nanosecond of the machine's time, however slow
    the emulation is. So its time limits hold on a busy host, and polling leaves time for the work.
    """
    files = _kernel(kernel)
    image, modules = files / "vmlinuz", files / "boot"
    khz = round(float(re.search(r"cpu MHz\s*: (\S+)", Path("/proc/cpuinfo").read_text())[1]) * 1000)
    khz = 1_000_000 if own_clock else khz
    # Without the clock's rate, most emulated boots hang while they measure it.
    words = f"console=ttyS0 quiet panic=-1 mitigations=off tsc_early_khz={khz} tsc=reliable"
    # A program starts three times as fast when its code, which QEMU has translated before, is at the same address.
    words += " norandmaps init_on_alloc=0"
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryDirectory(prefix="agentguard-machine-", dir="/var/tmp") as directory, ours:
        place = Path(directory)
        place.chmod(0o755)
        command = [need("qemu-system-x86_64"), "-M", "q35", "-accel", "tcg", "-cpu", _CPU, "-no-reboot"]
        command += ["-nodefaults", "-nic", "none", "-display", "none", "-m", str(megabytes), "-smp", str(cpus)]
        command += ["-kernel", image, "-initrd", _initramfs(place, modules), "-append", words, "-serial", "stdio"]
        command += ["-chardev", f"socket,id=port,fd={theirs.fileno()}", "-device", "virtio-serial-pci"]
        command += ["-device", "virtserialport,chardev=port"]
        for number, path in enumerate(_shared()):
            share = f"local,path={path},mount_tag=s{number},security_model=none,readonly=on,multidevs=remap"
            command += ["-virtfs", share]
        command += ["-icount", "shift=0"] if own_clock else []
        command += [word for file_system in disks for word in _disk(place, file_system)]
        tester = {"user": isolation.TESTER, "group": isolation.TESTER, "extra_groups": []}
        with theirs, (place / "console").open("wb") as console:
            streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
            qemu = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], **streams, **(tester if os.geteuid() == 0 else {})
            )
        try:
            machine = Machine(ours, place / "console", files, disks)
            machine.call("git init -q; git add -A; git commit -qm first", seconds=_BOOT_SECONDS)
            yield machine
        finally:
            qemu.kill()
            qemu.wait()
