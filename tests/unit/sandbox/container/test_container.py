"""The parts of the container back end that need no engine."""

import copy
import csv
import json

import msgspec
import pytest

from agentguard.errors import AgentGuardError
from agentguard.policy.load import load
from agentguard.sandbox.container import arguments, engine, environment, layout, verify
from agentguard.sandbox.container.arguments import ContainerSpec
from agentguard.sandbox.container.engine import Engine, EngineClient
from agentguard.sandbox.container.records import ContainerRecords
from agentguard.sandbox.spec import ContainerOptions, HostPaths, Mount, MountKind, SandboxSpec

from support.user import write

BIND, VOLUME, LINK, FILE = MountKind.RO_BIND, MountKind.VOLUME, MountKind.SYMLINK, MountKind.FILE
OWN = "/run/agentguard"
DOCKER = Engine(
    client=EngineClient("/bin/docker", {}, 60),
    is_podman_client=False,
    is_podman=False,
    is_service=True,
    is_this_machine=True,
    rootless=False,
    selinux=False,
    memory=1 << 30,
    controllers=frozenset({"memory", "cpus", "pids"}),
)
SPEC = ContainerSpec(
    image="image",
    labels={},
    mounts=[Mount(VOLUME, OWN, "copies"), Mount(VOLUME, "/work", "worktree"), Mount(BIND, "/usr", "/usr")],
    read_only=[OWN],
    runtime="runsc",
    memory=1000,
    cpus=0.5,
    pids=50,
)
INSPECTED = {
    "HostConfig": {
        "NetworkMode": "none",
        "Privileged": False,
        "SecurityOpt": ["no-new-privileges"],
        "ReadonlyRootfs": True,
        "LogConfig": {"Type": "none"},
        "AutoRemove": True,
        "Memory": 1000,
        "CpuQuota": 50_000,
        "PidsLimit": 50,
        "Runtime": "runsc",
    },
    "Config": {"Env": [*arguments.VARIABLES, "PATH=/bin", "http_proxy="], "Healthcheck": {"Test": ["NONE"]}},
    "Mounts": [{"Destination": "/work"}],
}
MOUNTS = [("/", False), (OWN, False), ("/work", True), ("/usr", False), ("/proc", True), ("/dev/null", True)]
REPORT = verify.ProcessReport(1, arguments.user(), [], 0, True, ["lo"], ["/dev/null"], MOUNTS, False, None)


def test_only_tools_are_bound_and_all_else_is_copied_behind_a_link():
    entries = (
        Mount(LINK, "/bin", "usr/bin"),
        Mount(BIND, "/data", "/data"),
        Mount(FILE, "/etc/passwd", "users"),
        Mount(FILE, "/etc/machine-id", "new each time"),
        home := Mount(VOLUME, "/home/a", "home"),
        Mount(BIND, "/home/a/notes", "/home/a/notes"),
        worktree := Mount(VOLUME, "/home/a/src/project", "worktree"),
        Mount(BIND, f"{OWN}/history", "/history"),
        Mount(BIND, "/sys/devices", "/sys/devices"),
        usr := Mount(BIND, "/usr", "/usr"),
        cover := Mount(BIND, "/usr/roots.pem", "/bundle"),
    )
    placed = layout.of(SandboxSpec(entries, "", True, host=HostPaths(tools=("/bin", "/usr", "/sys/devices"))))
    assert placed.mounts == [home, worktree, usr, cover]
    assert list(placed.copies) == ["copies/data", "copies/etc/machine-id", "copies/home/a/notes", "history"]
    assert {one.path: one.source for one in placed.layer} == {
        "/bin": "usr/bin",
        "/data": f"{OWN}/copies/data",
        "/etc/passwd": "users",
        "/etc/machine-id": f"{OWN}/copies/etc/machine-id",
    }
    link = Mount(LINK, "/home/a/notes", f"{OWN}/copies/home/a/notes")
    assert placed.in_volumes == [("home", "notes", link), ("home", "src/project", worktree)]


@pytest.mark.parametrize("entry", [Mount(BIND, "/dev/shm/a", "/dev/shm/a"), Mount(MountKind.DEVICE, "/dev/a", "/a")])
def test_what_a_container_cannot_have_is_refused(entry):
    with pytest.raises(AgentGuardError, match=f"cannot have {entry.path}"):
        layout.of(SandboxSpec((Mount(MountKind.TMPFS, "/dev/shm"), entry), "", True))


@pytest.mark.parametrize("path", ["/a,ro=false", '/a",source=/', "/a\nb", "/a:b c"])
def test_a_path_adds_no_option_to_its_mount(path):
    spec = msgspec.structs.replace(SPEC, mounts=[Mount(BIND, path, path)])
    (flag,) = (word for word in arguments.create(DOCKER, spec, "name", "{}") if word.startswith("--mount="))
    assert list(csv.reader([flag[8:]])) == [["type=bind", f"source={path}", f"target={path}", "ro=true"]]


@pytest.mark.parametrize(
    ("section", "key", "value", "problem"),
    [
        ("HostConfig", "NetworkMode", "bridge", "a network"),
        ("HostConfig", "CapAdd", ["NET_RAW"], "privileges"),
        ("HostConfig", "SecurityOpt", ["no-new-privileges:false"], "no no-new-privileges"),
        ("HostConfig", "ReadonlyRootfs", False, "a writable root"),
        ("HostConfig", "LogConfig", {"Type": "journald"}, "a log of its output"),
        ("HostConfig", "AutoRemove", False, "no removal at its end"),
        ("HostConfig", "RestartPolicy", {"Name": "always"}, "a restart policy"),
        ("HostConfig", "Memory", 0, "no limit on memory"),
        ("HostConfig", "CpuQuota", -1, "no limit on processors"),
        ("HostConfig", "PidsLimit", None, "no limit on processes"),
        ("HostConfig", "IpcMode", "host", "a shared namespace (IpcMode is host)"),
        ("HostConfig", "Runtime", "runc", "the runtime runc, and not runsc"),
        ("Config", "Env", ["http_proxy=http://a:b@c"], "the variable http_proxy"),
        ("Config", "Healthcheck", {"Test": ["CMD", "true"]}, "a health check"),
        (None, "Mounts", [{"Destination": "/var/lib/data"}], "a mount at /var/lib/data"),
    ],
)
def test_what_the_engine_reports_is_held_to_the_request(section, key, value, problem):
    assert list(verify.by_engine(INSPECTED, SPEC)) == []
    found = copy.deepcopy(INSPECTED)
    (found[section] if section else found)[key] = value
    assert list(verify.by_engine(found, SPEC)) == [problem]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"pid": 2}, "another process 1"),
        ({"ids": (0, 0)}, "another user"),
        ({"groups": [0]}, "further groups"),
        ({"capabilities": 1 << 13}, "capabilities"),
        ({"no_new_privs": False}, "no no-new-privileges"),
        ({"interfaces": ["lo", "eth0"]}, "the network interface eth0"),
        ({"devices": ["/dev/kvm"]}, "the device /dev/kvm"),
        ({"mounts": [*MOUNTS, ("/run/host", False)]}, "a mount at /run/host"),
        ({"mounts": [*MOUNTS, ("/usr/local", True)]}, "/usr/local writable"),
        ({"mounts": [*MOUNTS, (OWN, True)]}, f"{OWN} writable"),
        ({"mounts": [("/", True), *MOUNTS[1:]]}, "/ writable"),
        ({"mounts": [one for one in MOUNTS if one[0] != "/work"]}, "no mount at /work"),
    ],
)
def test_so_is_what_process_1_finds(change, problem):
    assert list(verify.by_process(REPORT, SPEC)) == []
    assert list(verify.by_process(msgspec.structs.replace(REPORT, **change), SPEC)) == [problem]


@pytest.mark.parametrize(
    ("wanted", "variables", "chosen"),
    [
        ("auto", {}, "podman"),
        ("auto", {"DOCKER_HOST": "ssh://a@b"}, "docker at ssh://a@b"),
        ("auto", {"DOCKER_CONTEXT": "big", "CONTAINER_CONNECTION": "other"}, "podman at other"),
        ("docker", {"CONTAINER_HOST": "ssh://a@b"}, "docker"),
    ],
)
def test_which_client_is_chosen(place, wanted, variables, chosen):
    for name in ("podman", "docker"):
        write(place / "bin" / name, "", 0o755)
    client = engine.find(ContainerOptions(wanted, env=tuple(variables.items())), [str(place / "bin")])
    assert (str(client), client.program.startswith(str(place))) == (chosen, True)


def test_a_client_gets_no_secret_of_the_callers():
    assert environment.for_client({"API_KEY": "a", "https_proxy": "b", "DOCKER_HOST": "c"}) == {"DOCKER_HOST": "c"}
    with pytest.raises(AgentGuardError, match="CONTAINER_HOST holds a password") as raised:
        environment.for_client({"CONTAINER_HOST": "ssh://me:hunter2@host/socket"})
    assert "hunter2" not in str(raised.value)


def test_a_record_that_cannot_be_read_is_left_alone(place):
    records, storage = ContainerRecords(str(place)), place / "tasks/t.1/sandbox"
    storage.mkdir(parents=True)
    records.save(record := records.new(str(storage), DOCKER))
    assert records.find(str(storage)) == record
    (file,) = place.glob("containers/storage.*")
    for content, says in ((json.dumps({"version": 2}), "later release"), ("{", "is damaged")):
        file.write_text(content)
        with pytest.raises(AgentGuardError, match=says):
            records.find(str(storage))
        assert record.id in records.ids_in_use()


def test_the_keys_are_the_users_and_a_container_stands_in_for_no_other_back_end(place):
    env, repo = {"HOME": str(place)}, place / "repo"
    write(repo / ".agentguard.toml", 'backend = "container"\ncontainer = { engine = "docker", runtime = "runc" }')
    loaded = load(env, str(repo), "sh", None, {})
    assert set(loaded.untrusted.values) == {"backend", "container.engine", "container.runtime"}
    assert (loaded.policy.backend, loaded.policy.container.runtime) == ("jail", None)
    with pytest.raises(AgentGuardError, match=r"container\.runtime.* is not valid"):
        load(env, None, "sh", None, {"container": {"runtime": "./program"}})
    with pytest.raises(AgentGuardError, match="fixes backend"):
        load(env, None, "sh", "hardened", {"backend": "container"})
