"""The profile, in Debian 13's AppArmor: read by its parser, and loaded into its kernel in an emulated machine.

Ubuntu's restriction is a patch that Debian's kernel lacks. A profile that allows all but user namespaces stands in.
"""

import json
import shlex
import subprocess

import pytest

from agentguard.util import apparmor

from support import debian
from support.machine import HOME, booted
from support.user import AGENTGUARD

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

RESTRICTED = """abi <abi/4.0>,
profile restricted flags=(attach_disconnected) {
  /{,**} rwlkm, /** pix,
  capability, network, unix, signal, ptrace, dbus, mqueue, mount, umount, pivot_root,
}
"""
# The next program gets this profile whatever its own is. So that is env, whose exec can then attach another.
RESTRICT = "echo exec restricted > /proc/self/attr/apparmor/exec; exec env"


@pytest.fixture(scope="module")
def package():
    def fill(suite, scratch, kept):
        suite.unpack(["apparmor", *(name for name in suite.dependencies("apparmor") if name.startswith("lib"))], kept)

    return debian.cached("apparmor", "trixie", fill)


@pytest.fixture(scope="module")
def parser(package):
    """The command line of the parser, with the C library of its own release."""
    libraries = package / "usr/lib/x86_64-linux-gnu"
    program = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, package / "usr/sbin/apparmor_parser"]
    return [*map(str, program), "--config-file=/dev/null", f"--base={package}/etc/apparmor.d"]


@pytest.mark.parametrize("home", ["/home/ada", "/home/ann@corp.example", "/home/Zoë A+B"])
def test_the_parser_takes_the_profile_and_refuses_a_broken_one(package, parser, home):
    def parse(text, *options):
        features = f"--kernel-features={package}/etc/apparmor.d/abi/4.0"
        command = [*parser, "--skip-kernel-load", "--skip-cache", features, *options]
        return subprocess.run(command, input=text.encode(), capture_output=True)

    assert b"version 4." in parse("", "--version").stdout
    text = apparmor.profile_text(program := f"{home}/.local/share/pipx/venvs/agentguard/bin/agentguard")
    compiled = parse(text, "--stdout")
    assert (compiled.returncode, b"Warning" in compiled.stderr) == (0, False), compiled.stderr
    assert parse(text, "--names").stdout.decode().split() == [apparmor.profile_path(program).rpartition("/")[2]]
    assert parse(text.replace("  userns,\n", ""), "--stdout").stdout not in (b"", compiled.stdout)
    broken = parse(text.replace("  userns,", "  usernamespace,"))
    assert (broken.returncode, b"syntax error" in broken.stderr) == (1, True), broken.stderr


def test_the_profile_lifts_a_restriction_for_the_daemon_and_its_launcher_alone(parser):
    with booted(kernel="6.12") as machine:
        machine.write("/sbin.new/apparmor_parser", f'#!/bin/sh\nexec {shlex.join(parser)} "$@"\n', root=True)
        machine.write("/restricted", RESTRICTED, root=True)
        machine.sh(
            "chmod +x /sbin.new/*; mount --bind /sbin.new /usr/sbin; mkdir /etc/apparmor.d;"
            "apparmor_parser --skip-cache /restricted",
            root=True,
        )
        # As pipx installs it: a link to the script.
        script = shlex.quote(f"{HOME}/ann@corp.example/my bin/agentguard")
        machine.sh(f"install -D {AGENTGUARD} {script}; ln -s {script} ~/agentguard")
        restricted = f"export AGENTGUARD_TIMEOUT_SCALE=10; {RESTRICT}"
        machine.sh("unshare --user true")
        assert "Permission denied" in machine.call(f"{restricted} unshare --user true", status=1).stderr
        assert (
            "cannot create a user namespace" in machine.call(f"{restricted} ~/agentguard run true", status=125).stderr
        )

        installed = machine.sh(f"{HOME}/agentguard doctor --install-apparmor-profile", root=True)
        name = machine.sh("ls /etc/apparmor.d")
        assert f"Installed /etc/apparmor.d/{name}." in installed
        machine.sh(f"{restricted} ~/agentguard daemon restart")
        work = "unshare --user true || echo refused > work"
        machine.sh(f"{restricted} ~/agentguard run --name=t sh -c '{work}'")
        assert machine.sh("git show agentguard/t:work") == "refused"

        daemon = json.loads(machine.sh("agentguard daemon status --json"))["pid"]
        children = machine.sh(f"cat /proc/{daemon}/task/*/children", root=True).split()
        titles = [machine.sh(f"cat /proc/{pid}/cmdline", root=True) for pid in children]
        launchers = [pid for pid, title in zip(children, titles, strict=True) if "launcher" in title]
        assert launchers, titles
        for pid in (daemon, *launchers):
            assert machine.sh(f"cat /proc/{pid}/attr/apparmor/current", root=True) == f"{name} (unconfined)"
        other = f'{restricted} python -c \'import subprocess; subprocess.run(["unshare", "--user", "true"])\''
        assert "Permission denied" in machine.call(other).stderr
