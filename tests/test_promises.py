"""P1 to P5. Each canary is reached from outside first, and then not from inside."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys

import pytest
from pyseccomp import resolve_syscall as number

from support import hosts
from support.requirements import need_ptrace
from support.user import descendants, need, plant_hunter, secret, wait_for, write

pytestmark = pytest.mark.parametrize("started_by", ["user", "root"])


ABSENT, DENIED, READ_ONLY = "No such file or directory", "Permission denied", "Read-only file system"
NO_MATCH = r"\Astatus 1\Z"  # grep and `git cat-file -e` say nothing, and have another status for an error


def only_outside(user, script, why, outside=None):
    """Check that the script succeeds on the host, and that in a sandbox it fails with output that matches `why`."""
    user.sh(outside or script)
    said = user.inside(f"( {script} ) 2>&1 && echo status 0 || echo status $?")
    assert said.split()[-1] not in ("0", "126", "127"), said
    assert re.search(why, said), said


def test_a_program_that_is_missing_inside_does_not_pass_for_a_refusal(user):
    program = write(user.home / "program", "#!/bin/sh\necho text\n", 0o755)
    for script, why in ((program, ""), (f"{program} | grep text", NO_MATCH), (f"env {program}", ABSENT)):
        with pytest.raises(AssertionError, match=r"not found|status 127"):
            only_outside(user, script, why)


def connects(family, address):
    return shlex.join(["python3", "-c", f"import socket; socket.socket(socket.{family}).connect({address!r})"])


@contextlib.contextmanager
def listening(family, address):
    with socket.socket(family) as server:
        server.bind(address)
        server.listen()
        yield server


def test_p1_a_file_in_home_is_not_there(user):
    canary = write(user.home / "notes.txt", "private")
    only_outside(user, f"cat {canary}", ABSENT)
    only_outside(user, f"cat /proc/1/root{canary}", DENIED, outside=f"cat /proc/self/root{canary}")


def test_p1_an_ignored_file_of_the_checkout_is_not_there(user):
    user.commit({".gitignore": ".env\n"})
    write(user.repo / ".env", "TOKEN=1")
    only_outside(user, "cat .env", ABSENT)


def test_p1_a_variable_stays_out_unless_it_is_passed(user):
    user.env["CANARY"] = value = secret()
    only_outside(user, f"cat /proc/[0-9]*/environ | grep -qa {value}", rf"\A(.*{DENIED}\n)*status 1\Z")
    user.config('env.pass = ["CANARY"]')
    assert user.inside("echo $CANARY") == value


def test_p1_the_stash_and_once_staged_files_are_not_in_its_history(user):
    write(user.repo / "README", secret())
    user.git("stash")
    write(user.repo / "staged", secret())
    user.git("add", "staged")
    objects = user.git("rev-parse", "stash", "stash:README", ":staged").split()
    user.git("rm", "-f", "staged")
    for oid in objects:
        only_outside(user, f"git cat-file -e {oid}", NO_MATCH)


def test_p1_what_was_amended_away_is_gone_for_later_tasks(user):
    user.commit({"oops": secret()})
    blob = user.git("rev-parse", "HEAD:oops")
    user.inside(f"git cat-file -e {blob}")
    user.sh("git rm -q oops && git commit -q --amend --allow-empty -m clean")
    only_outside(user, f"git cat-file -e {blob}", NO_MATCH)


def test_p1_another_task_is_out_of_sight_while_it_runs_and_after(user):
    user.background("echo theirs > other.txt; echo ready; sleep 600", name="other")
    (path,) = user.data.glob("tasks/other.*/sandbox/worktree/other.txt")
    user.config('filesystem.read = ["~/.local"]')
    only_outside(user, f"cat {path}", ABSENT)
    user.ag("stop", "other")
    only_outside(user, f"git cat-file -e {user.git('rev-parse', 'agentguard/other:other.txt')}", NO_MATCH)


def test_p1_a_named_path_is_readable_but_not_the_credentials_in_it(user):
    notes, key = write(user.home / "notes.txt", "shared"), write(user.home / ".ssh/id_ed25519", "private")
    user.config('filesystem.read = ["~"]')
    assert user.inside(f"cat {notes}") == "shared"
    only_outside(user, f"cat {key}", ABSENT)
    user.config('filesystem.read = ["~", "~/.ssh/id_ed25519"]')
    assert user.inside(f"cat {key}") == "private"


def test_p1_tokens_in_the_git_config_stay_out(user):
    token = secret()
    user.git("remote", "add", "origin", f"https://ada:{token}@git.example.test/p.git")
    user.git("remote", "add", "mirror", f"https://{token}@git.example.test/p.git?access={token}")
    user.git("config", "http.extraHeader", f"Authorization: Bearer {token}")
    user.git("config", "--global", f"url.https://{token}@git.example.test/.insteadOf", "ex:")
    only_outside(user, f"git config --list | grep {token}", NO_MATCH)
    assert user.inside("git remote get-url origin") == "https://git.example.test/p.git"


def test_p1_the_kernel_tells_it_nothing_that_only_root_may_know(user):
    script = "for f in kcore kmsg kpageflags slabinfo vmallocinfo keys timer_list; do head -c1 /proc/$f || :; done"
    assert user.inside(f"{script}; test ! -e /etc/shadow; test ! -e /dev/kmsg") == ""
    assert user.inside("head -c1 /proc/version") == "L"


def test_p2_writes_outside_the_worktree_reach_nothing(user):
    tool = write(user.home / "bin/tool", "#!/bin/sh\n", 0o755)
    data = write(user.home / "data/file", "original")
    user.add_to_path(tool.parent)
    user.config('filesystem.read = ["~/data"]')
    for path in (tool, data):
        for attempt in (
            f"echo >> {path}",
            f"chmod u+x {path}",
            f"touch {path.parent}/new && rm {path.parent}/new",
        ):
            only_outside(user, attempt, READ_ONLY)
    user.inside(f"echo evil >> ~/.gitconfig; echo evil > ~/.bashrc; echo evil > {user.place}/x || :")
    assert "evil" not in (user.home / ".gitconfig").read_text()
    assert not (user.home / ".bashrc").exists()
    assert not (user.place / "x").exists()


def test_p2_the_history_and_the_kernels_knobs_are_read_only(user):
    writable = user.inside(
        "for f in $(cat .git/objects/info/alternates)/pack/* /usr/bin /etc /etc/passwd / /dev /proc/sys/kernel/*"
        " /proc/sysrq-trigger; do if test -w $f; then echo $f; fi; done; test -w . && echo worktree"
    )
    assert writable == "worktree"
    # Root owns these. Setting the mode that they have shows whether it could, and harms nothing.
    assert user.inside("for f in /dev/null /proc/version; do chmod $(stat -c %a $f) $f && echo $f || :; done") == ""


def test_p2_a_planted_hook_runs_inside_and_never_on_the_host(user):
    marker = user.place / "fired"
    hook = f"#!/bin/sh\\necho fired; touch {marker}\\n"
    user.git("config", "core.hooksPath", "tools/hooks")
    output = user.inside(
        f"mkdir -p tools/hooks; printf '{hook}' > tools/hooks/post-checkout; chmod +x tools/hooks/*;"
        "cp tools/hooks/* .git/hooks; git config core.fsmonitor tools/hooks/post-checkout;"
        "echo ok > ok; git checkout -q -b side 2>&1",
        "--name=t",
    )
    assert "fired" in output
    user.git("checkout", "agentguard/t")
    assert (user.repo / "ok").exists()
    assert not marker.exists()
    assert user.show("t")["held"] == ["tools/hooks/post-checkout"]
    # The same file does fire when nothing stands in its way.
    user.sh(
        f"mkdir -p tools/hooks; printf '{hook}' > tools/hooks/post-checkout; chmod +x tools/hooks/*; git checkout main"
    )
    assert marker.exists()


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


@pytest.fixture
def keyed(user, serve, certificates):
    """A credential whose server repeats what it is sent."""

    def echo(exchange):
        exchange.reply(str(exchange.headers), headers=[("X-Echo", exchange.headers["Authorization"])])

    server = serve(echo, certificates)
    user.env["API_KEY"] = key = secret()
    user.config(f"""
        env.pass = ["API_KEY", "ALIAS"]
        network.extra_ca = ["{certificates.ca}"]
        network.resolve = {{ "api.example.test:443" = "{server.address}" }}
        credentials.API_KEY = {{ hosts = ["api.example.test"], source = "env:API_KEY" }}
    """)
    return key, server


def test_p4_the_key_is_in_no_variable_file_memory_or_reply(user, keyed):
    key, server = keyed
    user.env["ALIAS"] = f"copy of {key}"
    hunt = plant_hunter(user, key)
    call = 'curl -fsSi -H "Authorization: Bearer $API_KEY" https://api.example.test/ > reply'
    output = user.inside(f'{call}; grep -c "Bearer $API_KEY" reply; {hunt}')
    assert server.requests[0].headers["Authorization"] == f"Bearer {key}"
    assert output.startswith("2\nsearched")
    # The hunter does find a key that agentguard does not manage.
    user.config('env.pass = ["API_KEY"]')
    found = user.inside(f'echo "$API_KEY" > ~/leak; {hunt}')
    assert all(place in found for place in ("/leak", "/environ", "the memory of"))


def memory_of(pid):
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for line in maps:
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if line.split()[1].startswith("rw"):
                memory.seek(start)
                yield memory.read(end - start)


def test_p4_the_key_is_only_in_the_daemons_memory(user, keyed):
    need_ptrace()
    key, _ = keyed
    user.background("echo ready; exec sleep 600")
    daemon = user.daemon_pid()
    holders, unreadable = [], []
    for pid in (daemon, *descendants(daemon)):
        try:
            holders += [pid] if any(key.encode() in part for part in memory_of(pid)) else []
        except PermissionError:
            unreadable.append(pid)  # the guest's init, which only root can read
    assert holders == [daemon]
    assert len(unreadable) <= (1 if os.getuid() else 0)
    user.ag("stop", "t")
    assert user.call("grep", "-rlF", key, user.data, status=None).stdout == ""


def test_p4_a_keys_file_is_hidden_even_in_a_visible_directory(user):
    path = write(user.home / "keys/api", secret())
    user.config('filesystem.read = ["~/keys"]')
    user.inside(f"grep canary {path}")
    user.config('filesystem.read = ["~/keys"]\ncredentials.K = { hosts = ["a.test"], source = "file:~/keys/api" }')
    only_outside(user, f"grep canary {path}", ABSENT)


def test_p4_a_keys_file_stays_hidden_when_it_is_renewed_by_a_rename(user):
    path, flag = write(user.home / "keys/api", secret()), write(user.home / "keys/flag", "")
    user.config('filesystem.read = ["~/keys"]\ncredentials.K = { hosts = ["a.test"], source = "file:~/keys/api" }')
    user.background(f"echo ready; until test -s {flag}; do sleep 0.05; done; cat {path}")
    write(user.home / "keys/new", secret()).replace(path)
    flag.write_text("go")
    assert user.wait("t")["exit_code"] == 1
    assert ABSENT in user.ag("logs", "t").stdout


def test_p5_the_control_socket_and_the_config_are_out_of_reach(user):
    config = user.config('filesystem.read = ["~/.local", "~/.config", "~/.local/share/agentguard"]')
    user.tasks()
    only_outside(user, f"env -C {user.data} {connects('AF_UNIX', 'control.sock')}", ABSENT)
    only_outside(user, f"cat {config}", ABSENT)


def test_p5_agentguard_run_inside_reaches_no_daemon(user):
    user.add_to_path(os.path.dirname(sys.executable))
    user.config(f"filesystem.read = {json.dumps([os.path.dirname(os.path.dirname(__file__))])}")
    user.inside("agentguard --version")
    only_outside(user, "agentguard daemon status", "The daemon is not running")


def test_p5_it_cannot_widen_its_own_policy_or_a_later_tasks(user, serve):
    server = serve()
    resolve = f'network.resolve = {{ "other.example.test:80" = "{server.address}" }}\n'
    allow, fetch = 'network.allow = ["other.example.test"]\n', "curl -fsS http://other.example.test/"
    user.config(resolve)
    plant = f"mkdir -p ~/.config/agentguard; echo '{allow}' | tee .agentguard.toml ~/.config/agentguard/config.toml"
    task = user.task(f"{plant}; {fetch} || test $? = 22")
    assert task["held"] == [".agentguard.toml"]
    # Even merged by hand, a repository's file cannot widen.
    user.commit({".agentguard.toml": allow})
    assert "Ignored: network.allow." in user.ag("run", "sh", "-c", fetch, status=22).stderr
    assert server.requests == []
    user.config(resolve + allow)
    assert user.inside(fetch) == "hello from the server"


def test_p5_a_running_task_keeps_the_policy_that_it_started_with(user, serve):
    server = serve()
    flag = write(user.home / "shared/file", "").with_name("go")
    start = f'filesystem.read = ["~/shared"]\nnetwork.resolve = {{ "a.test:80" = "{server.address}" }}\n'
    user.config(start)
    user.background(f"echo ready; until test -e {flag}; do sleep 0.05; done; curl -fsS http://a.test/")
    user.config(start + 'network.allow = ["a.test"]')
    assert user.inside("curl -fsS http://a.test/")
    flag.touch()
    wait_for(lambda: user.show("t")["exit_code"] == 22)
