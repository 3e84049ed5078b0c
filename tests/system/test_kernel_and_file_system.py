"""What differs with the kernel, and with the file system of HOME. `tests/run kernels` runs these on several of each."""

import json
import os
import re

import pytest

from support import runaways
from support.requirements import LANDLOCK_ABI, SYSTEM_PATH
from support.user import need, wait_for, write

pytestmark = [pytest.mark.slow, pytest.mark.each_machine]


def file_system(user):
    return user.sh("stat -f -c %T .")


def extents(user, path):
    """Where on the disk a file's data is, and whether the kernel says that all of it is shared."""
    listed = user.call(need("filefrag", f"{SYSTEM_PATH}:/usr/sbin:/sbin"), "-sv", path).stdout
    rows = re.findall(r"^ *\d+: +\d+\.\. *\d+: +(\d+)\.\. *(\d+):(.*)", listed, re.MULTILINE)
    assert rows, listed
    return {(int(first), int(last)) for first, last, _ in rows}, all("shared" in flags for *_, flags in rows)


def test_a_carried_file_shares_its_extents_where_the_file_system_can_until_the_task_writes(user):
    can_share = file_system(user) in ("btrfs", "xfs")
    user.commit({".gitignore": "node_modules\n"})
    original = write(user.repo / "node_modules/blob", content := os.urandom(1 << 20))
    place, shared = extents(user, original)
    assert not shared

    def copies(folder):
        return [*(user.data / folder).rglob("blob")]

    user.inside("true", "--name=fresh")
    (fresh,) = copies("tasks")
    assert (fresh.read_bytes() == content, fresh.stat().st_ino == original.stat().st_ino) == (True, False)
    assert (extents(user, fresh) == (place, True), extents(user, original)[1]) == (can_share, can_share)

    wait_for(lambda: [*(user.data / "spares").rglob("*.list")], 60)
    (spare,) = copies("spares")
    assert (extents(user, spare) == (place, True)) == can_share

    user.ag("resume", "fresh", "--", "sh", "-c", "echo changed | dd of=node_modules/blob conv=notrunc")
    assert (fresh.read_bytes()[:8], original.read_bytes() == spare.read_bytes() == content) == (b"changed\n", True)
    assert (extents(user, original)[0], extents(user, fresh)[1]) == (place, False)


MAP_AND_CLOSE = """import ctypes, os, time
fd = os.open("/tmp", os.O_TMPFILE | os.O_RDWR)
size = 60 << 20
os.ftruncate(fd, size)
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
address = libc.mmap(None, size, 3, 1, fd, 0)
os.close(fd)
ctypes.memset(address, 1, size)
libc.msync(ctypes.c_void_p(address), size, 4)
time.sleep(45)"""


def test_a_deleted_file_that_is_only_mapped_counts_as_disk(user):
    """Btrfs gives a file one device number in stat(2), and another in /proc/PID/maps."""
    done = user.ag("run", "--name=t", "--disk=40M", "sh", "-ec", runaways.python(MAP_AND_CLOSE), status=137)
    assert "it was over its 40M (limits.disk)" in done.stderr


def test_a_task_makes_no_btrfs_subvolume(user):
    """A read-only one could not be removed, and each has a device number of its own."""
    if file_system(user) != "btrfs":
        pytest.skip("needs Btrfs: tests/run kernels --fs btrfs")
    btrfs = need("btrfs")
    user.sh(f"{btrfs} subvolume create ~/own; {btrfs} subvolume snapshot ~/own ~/copy")
    script = f"{btrfs} subvolume create made || {btrfs} subvolume snapshot -r ~/own made"
    done = user.ag("run", "--read", user.home / "own", "sh", "-c", script, status=1)
    assert done.stderr.count("Operation not permitted") == 2, done.stderr


def test_what_the_kernel_lacks_is_said_once_and_stays_in_show_and_doctor(user):
    lacks = LANDLOCK_ABI < 9
    notice = "Landlock cannot guard Unix sockets"
    assert user.ag("run", "true").stderr.count(notice) == lacks
    assert notice not in user.ag("run", "--name=t", "true").stderr
    task = user.show("t")
    assert (any(notice in text for text in task["notices"]), "landlock-sockets" in task["enforced"]) == (
        lacks,
        not lacks,
    )
    checks = json.loads(user.ag("doctor", "--json").stdout)["checks"]
    assert any("Linux 7.1" in check["fix"] for check in checks if check["fix"]) == lacks
