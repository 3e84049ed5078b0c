"""Bad input, and machines that lack something: one clear message, the right status, nothing left."""

import json
import os

import pytest

from agentguard.util import apparmor

from support import hosts
from support.requirements import without_kernel_notices
from support.user import write


def assert_refused(user, *args, status=125, says, **options):
    done = user.ag(*args, status=status, **options)
    message, fix = without_kernel_notices(done.stderr.splitlines())
    assert message.startswith("agentguard: ")
    assert fix.startswith("  Fix: ")
    assert all(words in done.stderr for words in says), done.stderr
    assert done.stdout == ""
    user.assert_nothing_left()


def test_outside_a_repository(user):
    assert_refused(user, "run", "true", cwd=user.home, says=["not in a git repository", "git init"])
    assert_refused(user, "run", "true", cwd=user.repo / ".git", says=["not a checkout"])


def test_a_sha256_repository_is_refused_with_a_line_that_makes_a_working_copy(user):
    new = write(user.home / "new/src/file", "content").parents[1]
    user.sh("git init -q --object-format=sha256 -b topic; git add -A; git commit -qm first", cwd=new)
    assert_refused(user, "run", "true", cwd=new, says=["sha256"])
    user.sh(user.ag("run", "true", cwd=new, status=125).stderr.partition("commits: ")[2], cwd=new / "src")
    # As with git 3, whose default this is.
    user.sh("git config --global init.defaultObjectFormat sha256")
    copy = {"cwd": user.home / "new-sha1", "env": {"GIT_DEFAULT_HASH": "sha256"}}
    assert user.git("status", "--short", "--branch", **copy) == "## topic"
    user.inside("cp src/file work", "--name=t", **copy)
    assert user.git("show", "agentguard/t:work", **copy) == "content"


@pytest.mark.parametrize("flags", [[], ["-d"]])
def test_a_missing_command(user, flags):
    user.commit({"bad-interpreter": "#!/no/such\n"})
    user.sh("chmod +x bad-interpreter; git commit -qam mode")
    for command in ("no-such-command", "./no-such-file", "./bad-interpreter"):
        assert_refused(user, "run", *flags, command, status=127, says=[f"{command}: command not found"])
    for command in ("./README", "./src"):
        assert_refused(user, "run", *flags, command, status=126, says=["cannot be run"])


@pytest.mark.parametrize("name", ["", "../up", "a/b", "a b", "-x", ".x", "x.", "a..b", "x.lock", "é", "x\n", "x" * 65])
@pytest.mark.sample(4)
def test_a_bad_task_name(user, name):
    assert_refused(user, "run", f"--name={name}", "true", says=["cannot be a task's name"])


def test_a_name_that_is_taken(user):
    user.task("touch work")
    assert "already" in user.ag("run", "--name=t", "true", status=125).stderr
    user.ag("rm", "t")
    assert "branch agentguard/t exists" in user.ag("run", "--name=t", "true", status=125).stderr
    user.git("branch", "-m", "agentguard/t", "agentguard")
    assert_refused(user, "run", "true", says=["in the way"])


def test_a_bad_config(user):
    path = user.config('[network]\nalow = ["example.com"]\n')
    assert_refused(user, "run", "true", says=[str(path), "network.alow", "network.allow"])
    assert "network.alow" in user.ag("doctor", status=1).stdout
    user.config('network.extra_ca = ["~/.gitconfig"]')
    assert_refused(user, "run", "true", says=["holds no certificate"])
    user.config('filesystem.read = ["/"]')
    assert_refused(user, "run", "true", says=["a sandbox has its own"])


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["run"], "no command"),
        (["run", "--allow", "https://example.com/", "true"], "no scheme"),
        (["run", "--timeout", "soon", "true"], "10m"),
        (["run", "--backend", "docker", "true"], '"jail"'),
        (["run", "--profile", "cluade", "true"], "claude"),
        (["run", "--detach-key", "x", "true"], "ctrl-"),
        (["run", "--bogus", "true"], "--bogus"),
        (["shwo"], "agentguard show"),
        (["status"], "agentguard ls"),
        (["claude"], "agentguard run claude"),
        *(([command, "nobody"], "no task named nobody") for command in ("show", "logs", "attach", "stop", "rm")),
    ],
)
@pytest.mark.sample(2)
def test_bad_words(user, args, says):
    assert_refused(user, *args, says=[says])


def test_a_data_directory_that_cannot_be_made(user):
    done = user.ag("ls", env={"XDG_DATA_HOME": str(user.repo / "README")}, status=125)
    assert "XDG_DATA_HOME" in done.stderr


@pytest.mark.parametrize(
    ("feature", "says"),
    [
        ("user namespaces", "CONFIG_USER_NS"),
        ("the right to unshare", "container"),
        ("network namespaces", "namespace support"),
        ("seccomp", "CONFIG_SECCOMP_FILTER"),
        ("mount_setattr", "Linux 5.15"),
    ],
)
def test_a_kernel_that_lacks_what_the_jail_needs_runs_nothing(user, feature, says):
    hosts.start_daemon(user, hosts.lacking(feature))
    for _ in range(2):
        assert_refused(user, "run", "echo", "ran", says=[says])
    assert says in user.ag("doctor", status=1).stdout


def test_apparmors_limit_is_named_with_a_narrow_fix(user):
    knob = write(user.place / "kernel/apparmor_restrict_unprivileged_userns", "1\n")
    machine = hosts.with_root("--bind", knob.parent, "/proc/sys/kernel")
    hosts.start_daemon(user, machine + hosts.lacking("the right to unshare"))
    assert_refused(user, "run", "true", says=["AppArmor", "doctor --install-apparmor-profile"])
    user.ag("daemon", "stop")
    profiles = write(user.place / "etc" / os.path.relpath(apparmor.profile_path(user.program), "/etc"), "").parent
    machine += ["--tmpfs", "/etc", "--ro-bind", *["/etc/ld.so.cache"] * 2, "--bind", profiles, "/etc/apparmor.d"]
    hosts.start_daemon(user, machine + hosts.lacking("the right to unshare"))
    assert_refused(user, "run", "true", says=["started without agentguard's profile", "agentguard daemon restart"])
    assert_refused(
        user, "doctor", "--install-apparmor-profile", says=[f"sudo env PYTHONDONTWRITEBYTECODE=1 {user.program}"]
    )


def test_without_landlock_tasks_run_and_the_gap_is_reported(user):
    hosts.start_daemon(user, hosts.lacking("landlock"))
    assert "Landlock is missing" in user.ag("run", "--name=t", "touch", "work").stderr
    assert "landlock" not in user.show("t")["enforced"]
    assert user.branches() == ["agentguard/t"]
    report = json.loads(user.ag("doctor", "--json").stdout)
    (check,) = (check for check in report["checks"] if check["name"] == "landlock")
    assert (report["ok"], check["status"]) == (True, "missing")
    assert "5.19" in check["fix"]


def test_without_ipv6_tasks_run_and_reach_the_network(user, serve):
    hosts.start_daemon(user, hosts.lacking("ipv6"))
    user.config(f'network.resolve = {{ "a.test:80" = "localhost:{serve().port}" }}')
    script = "! python3 -c 'import socket; socket.socket(socket.AF_INET6)' && curl -fsS http://a.test/"
    assert user.inside(script, "--allow=a.test") == "hello from the server"


def test_doctor_finds_every_layer_in_a_real_jail(user):
    report = json.loads(user.ag("doctor", "--json", cwd="/").stdout)
    passed = {check["name"] for check in report["checks"] if check["status"] == "ok"}
    assert passed >= {*user.task("true")["enforced"], "git", "config"}
    assert "Tasks can run here" in user.ag("doctor").stdout
