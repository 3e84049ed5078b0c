"""P3: a task reaches no host, socket, bus or process unless allowed. Each canary is first reached from outside."""

import os
import shlex
import socket
import subprocess

import pytest
from pyseccomp import resolve_syscall as number

from support import hosts
from support.canaries import ABSENT, DENIED, connects, listening, only_outside
from support.user import need, secret, write

pytestmark = pytest.mark.parametrize("started_by", ["user", "root"])


def test_p3_a_process_of_the_user_is_out_of_reach(user):
    with subprocess.Popen(["sleep", "600"]) as process:
        try:
            only_outside(user, f"kill -0 {process.pid}", "No such process")
            only_outside(user, f"grep -a 600 /proc/{process.pid}/cmdline", ABSENT)
        finally:
            process.kill()


def test_p3_a_port_of_the_host_is_out_of_reach_directly_and_through_the_proxy(user, serve):
    server = serve()
    only_outside(user, connects("AF_INET", ("127.0.0.1", server.port)), "ConnectionRefusedError")
    for host in ("127.0.0.1", "localhost"):
        only_outside(user, f"curl -fsS --noproxy '' http://{host}:{server.port}/", "returned error: 403")
    assert len(server.requests) == 2


@pytest.mark.parametrize("landlock", [True, False], ids=["landlock", "masks"])
def test_p3_a_unix_socket_is_out_of_reach_even_in_a_visible_directory(user, landlock):
    if not landlock:
        hosts.start_daemon(user, hosts.lacking("landlock"))
    write(user.home / "shared/file", "visible")
    user.config('filesystem.read = ["~/shared"]')
    # The first is not shown. The second is, and Landlock guards it or a mask covers it.
    for name, why in (("agent.sock", ABSENT), ("shared/agent.sock", "PermissionError|ConnectionRefusedError")):
        path = user.home / name
        with listening(socket.AF_UNIX, str(path)):
            only_outside(user, connects("AF_UNIX", str(path)), why)
    assert user.inside("cat ~/shared/file") == "visible"


def test_p3_a_socket_made_later_is_out_of_reach_or_the_gap_is_reported(user):
    path = write(user.home / "shared/file", "").with_name("late.sock")
    user.config('filesystem.read = ["~/shared"]')
    attempt = connects("AF_UNIX", str(path))
    user.background(f"echo ready; until test -e ~/shared/go; do sleep 0.05; done; {attempt}")
    with listening(socket.AF_UNIX, str(path)):
        user.sh(f"{attempt}; touch ~/shared/go")
        task = user.wait("t")
    if "landlock-sockets" in task["enforced"]:
        assert "PermissionError" in user.ag("logs", "t").stdout
    else:
        assert any("Unix sockets" in notice for notice in task["notices"])


def test_p3_an_abstract_socket_is_out_of_reach(user):
    name = "\0" + secret()
    with listening(socket.AF_UNIX, name):
        only_outside(user, connects("AF_UNIX", name), "ConnectionRefusedError")


@pytest.mark.parametrize(("kind", "why"), [("path", ABSENT), ("abstract", "Connection refused")])
def test_p3_the_session_bus_is_out_of_reach(user, kind, why):
    address = f"unix:{kind}={user.place}/bus"
    command = [need("dbus-daemon"), "--session", "--nofork", "--print-address", f"--address={address}"]
    with subprocess.Popen(command, env=user.env, stdout=subprocess.PIPE) as bus:
        try:
            assert bus.stdout.readline()
            user.env["DBUS_SESSION_BUS_ADDRESS"] = address
            call = "--print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.ListNames"
            only_outside(user, f"{need('dbus-send')} --bus={address} {call}", why)
        finally:
            bus.kill()


def test_p3_it_holds_no_descriptor_of_the_hosts_and_cannot_take_its_inits(user):
    with open(write(user.home / "open.txt", "x")) as leaked:
        listing = user.inside("ls /proc/$$/fd", pass_fds=[leaked.fileno()])
    assert listing.split() == ["0", "1", "2"]
    for attempt in ("readlink -v /proc/{}/fd/0", "head -c0 /proc/{}/mem"):
        user.inside(attempt.format("$$"))
        only_outside(user, attempt.format(1), DENIED, outside=attempt.format("$$"))


def test_p3_it_cannot_get_capabilities_or_use_unconfined_parts_of_the_kernel(user):
    only_outside(user, "unshare --user true", "Operation not permitted")
    status = user.inside("grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status; id -u").splitlines()
    assert {line.split()[1] for line in status if line.startswith("Cap")} == {"0" * 16}
    assert status[-3:] == ["NoNewPrivs:\t1", "Seccomp:\t2", str(os.getuid() or 1000)]
    # Each call is malformed, so outside it does nothing, but fails in another way than it does inside.
    probe = (
        "import ctypes, errno, sys\nlibc = ctypes.CDLL(None, use_errno=True)\n"
        "for call in eval(sys.argv[1]):\n"
        "  libc.syscall(*map(ctypes.c_long, call)); print(errno.errorcode[ctypes.get_errno()])"
    )
    calls = {
        (number(0, "ioctl"), -1, 0x5412, 0): "EPERM",  # TIOCSTI
        (number(0, "ioctl"), -1, 0x1_0000_5412, 0): "EPERM",  # the kernel ignores the high bits
        (number(0, "setns"), -1, 0): "EPERM",
        (number(0, "clone3"), 0, 0): "ENOSYS",
        (number(0, "io_uring_enter"), -1, 0, 0, 0, 0, 0): "EPERM",
        (number(0, "keyctl"), -1, 0, 0, 0, 0): "EPERM",
        (number(0, "socket"), 17, 99, 0): "EAFNOSUPPORT",  # AF_PACKET
    }
    command = shlex.join(["python3", "-c", probe, repr(list(calls))])
    assert user.inside(command).split() == list(calls.values())
    assert all(outside != inside for outside, inside in zip(user.sh(command).split(), calls.values(), strict=True))
