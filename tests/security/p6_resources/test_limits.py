"""Runaways are contained and named, with no cgroup. `system/test_cgroups.py` does the same with one."""

import json
import os

import pytest

from support import hosts, runaways
from support.requirements import without_kernel_notices
from support.runaways import WORK
from support.shell import Shell
from support.user import need, wait_for, write


@pytest.fixture
def bystander(user):
    """A second task, which must answer afterwards as it did before."""
    shell = Shell(user, name="bystander")
    assert shell.run("echo here") == (0, "here")
    yield shell
    assert shell.run("echo still here") == (0, "still here")
    assert "limit" not in shell.end()


def work_of(user, name="t"):
    return user.git("show", f"agentguard/{name}:work")


def test_memory(user, bystander):
    user.inside(runaways.allocate(200, "pass"))
    done = user.ag("run", "--name=t", "--memory=100M", "sh", "-ec", runaways.allocate(200), status=137)
    assert "limit:  python3 was killed: the task was over its 100M (limits.memory)" in done.stderr
    assert (work_of(user), user.show("t")["used"]["memory"] > 100 << 20) == ("work", True)


def test_files_in_memory_count_and_shared_pages_count_once(user):
    share = runaways.allocate(40, "import os; [os.fork() for _ in range(3)]; time.sleep(1.5)")
    assert user.task(share, "--memory=100M", name="shared")["alerts"] == []
    fill = "for place in /dev/shm /var/tmp; do head -c 60M /dev/zero > $place/f; done; exec sleep 60"
    user.task(fill, "--memory=100M", status=137)
    assert ("limit", "memory") in user.alerts()


SPAWN = 'import subprocess; end = time.time() + 2\nwhile time.time() < end: subprocess.run(["true"])'
MAP = """import mmap, time
file = open("/dev/shm/block", "w+b")
file.truncate(70 << 20)
block = mmap.mmap(file.fileno(), 0)
for _ in range(70): block.write(bytes(1 << 20))
time.sleep(1)"""
THREAD = """import ctypes, threading, time
def hold():
    time.sleep(0.2)
    kept = [b"x" * (1 << 20) for _ in range(200)]
    time.sleep(60)
threading.Thread(target=hold).start()
ctypes.CDLL(None).pthread_exit(0)"""


@pytest.mark.parametrize(
    ("script", "status"),
    [(runaways.allocate(70, SPAWN), 0), (runaways.python(MAP), 0), (runaways.python(THREAD), 137)],
    ids=["children on their way", "a mapped file", "no main thread"],
)
@pytest.mark.sample(1)
def test_memory_is_counted_once_and_wherever_it_is(user, script, status):
    user.inside(script, "--memory=120M", status=status)


def test_runtimes_that_reserve_much_run_under_a_small_limit(user):
    user.add_to_path(os.path.dirname(need("node")))
    script = "node -e 'new WebAssembly.Memory({initial: 1}); console.log(1)'; ulimit -v"
    assert user.inside(script, "--memory=200M").split() == ["1", "unlimited"]


def test_processes(user, bystander):
    user.config("checkpoints.auto = false")  # whose git would count
    assert user.inside(runaways.FORK) == "100"
    done = user.ag("run", "--name=t", "--pids=20", "sh", "-ec", runaways.FORK)
    assert (done.stdout, work_of(user)) == ("19\n", "work")
    assert "it reached its 20 processes and threads (limits.pids)" in done.stderr
    bomb = f"{WORK}; echo ready; for n in $(seq 100); do sleep 60 & done; wait"
    user.ag("run", "-d", "--name=full", "--pids=20", "bash", "-c", bomb)
    wait_for(lambda: ("limit", "pids") in user.alerts("full"))
    assert "+work" in user.ag("diff", "full").stdout
    assert user.show("full")["limits"]["pids"] == {"value": 20, "hard": True}


@pytest.mark.parametrize("started_by", ["root"])
def test_roots_processes_are_counted_by_sampling(user):
    task = user.task(f"({runaways.FORK}); sleep 60", "--pids=20", status=137)
    assert (task["ended_by"], task["limits"]["pids"]["hard"], work_of(user)) == ("limit", False, "work")


def test_cpus(user, bystander):
    user.background(runaways.SPIN, "--cpus=1")
    assert user.ag("logs", "t").stdout.split()[0] == "1"
    assert user.inside("nproc; nice").split() == [str(os.cpu_count()), str(os.nice(0) + 5)]
    wait_for(lambda: user.show("t")["used"]["cpu_seconds"] > 0)
    user.ag("stop", "t")
    assert work_of(user) == "work"


def test_open_files(user):
    script = runaways.python("""
import os, time
count = 0
try:
    while count < 200:
        count = os.open("/", os.O_RDONLY)
except OSError:
    print(count, "ready", flush=True)
    time.sleep(60)""")
    user.inside(script)
    user.config("limits.open_files = 100")
    user.background(f"! ulimit -n 200; {script}")
    assert "99 ready" in user.ag("logs", "t").stdout
    wait_for(lambda: ("limit", "open_files") in user.alerts())


@pytest.mark.parametrize(
    "fill",
    [
        "head -c 30M /dev/zero > ~/big; head -c 30M /dev/zero > /tmp/big",
        "mkdir /tmp/locked; exec 3> /tmp/locked/big; chmod 0 /tmp/locked; head -c 60M /dev/zero >&3",
        "exec 3> /tmp/big; rm /tmp/big; head -c 60M /dev/zero >&3",
        'python3 -c \'import ctypes, os, time; fd = os.open("/tmp", os.O_TMPFILE | os.O_RDWR); '
        "ctypes.CDLL(None).mmap(0, 4096, 1, 1, fd, 0); "
        "os.write(fd, bytes(60 << 20)); os.close(fd); time.sleep(60)' & :",
    ],
    ids=["in sight", "locked away", "deleted", "only mapped"],
)
def test_disk(user, fill):
    """On a disk of its own, where no other test takes or frees room."""
    with hosts.own_disk(user, 200):
        assert user.task(f"{fill}; sleep 0.6", name="free")["alerts"] == []
        done = user.ag("run", "--name=t", "--disk=40M", "sh", "-ec", f"{WORK}; {fill}; sleep 60", status=137)
        assert "t went over limit. 1 commit" in done.stderr
        assert "it was over its 40M (limits.disk)" in done.stderr
        user.ag("resume", "t", "--", "sh", "-c", "sleep 0.6; rm -f /tmp/big")


@pytest.mark.parametrize("where", ["/tmp", "."])
@pytest.mark.sample(1)
def test_one_fallocate_fills_the_disk_and_the_work_still_comes_out(user, where):
    with hosts.own_disk(user, 64):
        bystander = Shell(user, name="bystander")
        assert bystander.run("sleep 0.3")[0] == 0
        take_all = f"free=$(( $(stat -fc '%a * %S' /tmp) )); test $free -lt 70000000; fallocate -l $free {where}/all"
        task = user.task(f"{WORK}; head -c 1M /dev/urandom > more; {take_all}; sleep 60", status=137)
        assert (task["state"], work_of(user)) == ("finished", "work")
        assert [one.partition(",")[0] for one in task["left"]] == ["the file all"] * (where == ".")
        assert "it was filling the disk" in user.alerts()["limit", "disk"]["detail"]
        assert bystander.run("echo here") == (0, "here")
        bystander.end()


def test_output(user, bystander):
    user.config('limits.output = "1M"')
    done = user.ag("run", "--name=t", "sh", "-c", f"{WORK}; seq 1000000")
    assert len(done.stdout) > 6_000_000
    assert "only the last 1M of its output are kept (limits.output)" in done.stderr
    kept = user.ag("logs", "t").stdout
    assert (400_000 < len(kept) < 1 << 20, kept.endswith("\n1000000\n"), work_of(user)) == (True, True, "work")


def test_a_warning_comes_before_the_time_limit(user):
    said = user.ag("run", "--name=t", "--timeout=1s", "sleep", "60", status=124).stderr.splitlines()
    assert without_kernel_notices(said)[0] == "agentguard: t: 0.1 seconds are left of its 1s (limits.timeout)."
    assert list(user.alerts()) == [("limit", "timeout near"), ("limit", "timeout")]


@pytest.mark.slow
def test_show_and_doctor_say_which_limits_are_hard(user):
    assert "rounded up to 1" in without_kernel_notices(user.task("true", "--memory=1G", "--cpus=0.5")["notices"])[0]
    rows = dict(line.split("  ", 1) for line in user.ag("show", "t").stdout.splitlines())
    assert rows["hard limits"].strip() == "cpus 1, pids 8192, open_files 65536, output 64M"
    assert rows["sampled limits"].strip() == "memory 1G, disk 100G"
    checks = {check["name"]: check for check in json.loads(user.ag("doctor", "--json").stdout)["checks"]}
    assert (checks["cgroup"]["status"], "daemon install" in checks["cgroup"]["fix"]) == ("missing", True)


@pytest.mark.parametrize(
    ("setting", "fix"),
    [
        ('memory = "8"', "with its unit"),
        ("memory = 8", "a string"),
        ('memory = "1M"', "at least 16M"),
        ('memory = "150%"', "from 1% to 100%"),
        ('pids = "many"', "a whole number from 1"),
        ("pids = 1.5", "a whole number"),
        ("pids = true", "a whole number"),
        ("cpus = 0", "a number from 0.01"),
        ("cpus = nan", "a number from 0.01"),
    ],
)
@pytest.mark.sample(1)
def test_a_bad_limit_names_its_fix(user, setting, fix):
    user.config(f"[limits]\n{setting}")
    assert fix in user.ag("run", "true", status=125).stderr


def test_a_repository_may_lower_a_limit_and_not_raise_it(user):
    write(user.repo / ".agentguard.toml", '[limits]\npids = 100\ndisk = "1T"\nmemory = "10%"')
    task = user.task("true")
    assert (task["limits"]["pids"]["value"], task["limits"]["disk"]["value"]) == (100, 100 << 30)
    assert "Ignored: limits.disk." in task["notices"][0]
