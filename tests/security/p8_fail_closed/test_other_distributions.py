"""What differs on WSL, NixOS, Ubuntu and others, each made from this machine with mounts."""

import os
import shutil
import sys

import pytest

from support import hosts
from support.user import need, secret, write


def test_wsls_windows_path_and_snaps_are_left_out_and_no_local_share_is_shown(user):
    drive, other, canary = user.place / "c", user.place / "other/.local", secret()
    drive.mkdir()
    write(other / "bin/tool", "#!/bin/sh\necho tool\n", 0o755)
    write(other / "share/auth.json", canary)
    write(user.place / "snap/bin/go.gofmt", "")
    user.env["PATH"] += f":{drive}/bin:{other}/bin:/snap/bin"
    machine = hosts.with_root("--bind", user.place / "snap", "/snap", without=["/snap"])
    fill = f"mkdir {drive}/bin; printf '#!/bin/sh\\necho windows' > {drive}/bin/exe; chmod +x {drive}/bin/exe; exe"
    become = 'exec unshare --map-user="$0" --map-group="$0" "$@"'
    script = f"mount -t tmpfs C: {drive}; {fill}; {become}"
    assert user.call(*machine, "unshare", "-rm", "sh", "-ec", script, "1000", user.program, "ls").stdout.startswith(
        "windows"
    )
    done = user.ag("run", "sh", "-c", f"tool; cat {other}/share/auth.json; ls {drive}/bin", status=2)
    assert (done.stdout, done.stderr.count("No such file")) == ("tool\n", 2)
    assert "the Windows directories of your PATH" in done.stderr
    assert "your snaps (go)" in done.stderr


def test_libseccomp_is_found_without_ldconfig_or_a_compiler_as_on_nixos(user):
    found = filter(None, (shutil.which(name, path="/sbin:/usr/bin") for name in ("ldconfig", "gcc", "cc", "ld")))
    true = need("true")
    machine = hosts.with_root(*(word for path in found for word in ("--ro-bind", true, os.path.realpath(path))))
    assert "Unable to find" in user.call(*machine, sys.executable, "-c", "import pyseccomp", status=1).stderr
    hosts.start_daemon(user, machine)
    assert user.inside("grep Seccomp: /proc/self/status").split() == ["Seccomp:", "2"]


def test_under_apparmors_limit_the_daemon_starts_through_the_command_that_has_the_profile(user):
    knob = write(user.place / "kernel/apparmor_restrict_unprivileged_userns", "1\n")
    ran = user.place / "ran"
    script = write(
        user.place / "script", f"#!/bin/sh\necho $@ > {ran}\nexec {sys.executable} -m agentguard $@\n", 0o755
    )
    command = ["--bind", script, user.program]
    for machine, through in ((command, False), ([*command, "--bind", knob.parent, "/proc/sys/kernel"], True)):
        user.call(*hosts.with_root(*machine), sys.executable, "-m", "agentguard", "ls")
        assert (ran.exists(), user.ag("daemon", "stop").returncode) == (through, 0)
    assert ran.read_text() == "daemon run\n"


@pytest.mark.parametrize("started_by", ["root"])
def test_a_proc_that_is_mounted_noatime(user):
    hosts.start_daemon(user, ["unshare", "-m", "sh", "-ec", 'mount -o remount,bind,noatime /proc; exec "$@"', "sh"])
    assert "noatime" in user.inside("grep ' /proc proc' /proc/mounts")
