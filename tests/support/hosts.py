"""Other machines, made from this one: command prefixes under which the kernel or the root differs."""

import contextlib
import os
import sys

from support.user import need, wait_for

_FILTER = """
import errno, os, sys, pyseccomp as s
f = s.SyscallFilter(s.ALLOW)
{rules}
f.load()
os.execv(sys.argv[1], sys.argv[1:])
"""
_LACKING = {
    "landlock": 'f.add_rule(s.ERRNO(errno.ENOSYS), "landlock_create_ruleset")',
    "ipv6": 'f.add_rule(s.ERRNO(errno.EAFNOSUPPORT), "socket", s.Arg(0, s.EQ, 10))',
    "seccomp": 'f.add_rule(s.ERRNO(errno.EINVAL), "prctl", s.Arg(0, s.EQ, 22))',
    "user namespaces": 'f.add_rule(s.ERRNO(errno.EINVAL), "unshare", s.Arg(0, s.MASKED_EQ, 1 << 28, 1 << 28))',
    "network namespaces": 'f.add_rule(s.ERRNO(errno.EINVAL), "unshare", s.Arg(0, s.MASKED_EQ, 1 << 30, 1 << 30))',
    "the right to unshare": 'f.add_rule(s.ERRNO(errno.EPERM), "unshare")',
    "mount_setattr": 'f.add_rule(s.ERRNO(errno.ENOSYS), "mount_setattr")',
}


def lacking(feature):
    """The kernel answers as one without the feature does."""
    return [sys.executable, "-c", _FILTER.format(rules=_LACKING[feature])]


def with_root(*changes, without=()):
    """A root like this machine's, with bubblewrap's `changes`."""
    command = [need("bwrap")]
    for path in (f"/{name}" for name in os.listdir("/") if f"/{name}" not in without):
        if os.path.islink(path):
            command += ["--symlink", os.readlink(path), path]
        elif os.path.isdir(path):
            command += ["--dev-bind", path, path]
    return [*command, *map(str, changes)]


@contextlib.contextmanager
def own_disk(user, megabytes, inodes=None):
    """The daemon's data directory is a small file system, which only the daemon sees."""
    user.data.mkdir(parents=True)
    mount = f"mount -t tmpfs -o size={megabytes}m,mode=700{f',nr_inodes={inodes}' if inodes else ''} disk {user.data}"
    uid, gid = os.getuid(), os.getgid()
    then = f"exec unshare --map-user={uid} --map-group={gid} {user.program} daemon run"
    daemon = user.start_program("unshare", "-rm", "sh", "-ec", f"{mount}; {then}", stderr=None)
    try:
        wait_for(lambda: os.path.exists(f"/proc/{daemon.pid}/root{user.data}/control.sock"))
        for name in ("control.sock", "daemon.lock"):
            (user.data / name).symlink_to(f"/proc/{daemon.pid}/root{user.data}/{name}")
        wait_for(lambda: user.ag("daemon", "status", status=None).returncode == 0)
        assert user.daemon_pid() == daemon.pid
        yield
    finally:
        daemon.terminate()
        daemon.communicate()


def start_daemon(user, prefix):
    """Tasks then run on that machine, since they are the daemon's children."""
    user.call(*prefix, user.program, "ls")
