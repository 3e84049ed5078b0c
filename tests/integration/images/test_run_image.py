"""`run --image`, from a real registry."""

import json
import shutil
from pathlib import Path

import pytest

from support import agents, engines, roots
from support.backends import choose
from support.model import DONE, Model
from support.registry import busybox_root, install, layer, symlink
from support.servers import API
from support.user import need, write


@pytest.fixture
def root(place):
    return busybox_root(place / "root")


def images(user):
    return {one["name"]: one for one in json.loads(user.ag("image", "ls", "--json").stdout)}


@pytest.fixture
def kind(user, request):
    if request.param == "podman":
        with engines.chosen(user, request.param, None):
            yield request.param
    else:
        choose(user, request.param)
        yield request.param


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "kind",
    [
        "jail",
        *(pytest.param(one, marks=pytest.mark.slow) for one in ("gvisor", "qemu")),
        pytest.param("podman", marks=[pytest.mark.slow, pytest.mark.root]),
    ],
    indirect=True,
)
def test_an_image_with_no_git_libc_or_python_runs_a_task(user, registry, root, network, kind):
    server = network()
    host_only = write(user.home / "bin/host-only", "#!/bin/sh\n", 0o755)
    user.add_to_path(host_only.parent)
    own = layer(
        ("opt/tools/only-here", "#!/bin/sh\necho $GREETING"),
        ("usr/share/roots.pem", "the image's own"),
        symlink("etc/ssl/cert.pem", "/usr/share/roots.pem"),
        symlink("leak", user.home),
    )
    reference = registry.push("team/dev:1", root, own, env=["PATH=/opt/tools:/bin", "GREETING=hello", "HOME=/root"])
    user.ag("image", "pull", reference, *(["--kernel", roots.kernel()] if kind == "qemu" else []))
    script = f"""
        only-here; cat /etc/os-release; echo $HOME
        test ! -e {host_only}; test ! -e /leak/bin/host-only; test ! -e /usr/bin/python3
        if touch /opt/tools/new /etc/os-release 2>/dev/null; then exit 1; fi
        cmp /etc/ssl/cert.pem $SSL_CERT_FILE
        git ls-remote https://{API}/a.git >/dev/null 2>&1 || :
        $SHELL -c '[[ -n $BASH_VERSION ]]'
        git clone -q . /tmp/clone
        touch work; git add work; git commit -qm 'In the image'; touch uncommitted
    """
    done = user.ag("run", "--name=t", "--image", reference, "sh", "-ec", script)
    assert done.stdout == f"hello\nID=test-image\n{user.home}\n"
    assert [one.path.partition("?")[0] for one in server.requests][:1] == ["/a.git/info/refs"]
    assert {"work", "uncommitted"} <= user.files_on("agentguard/t")
    assert "the tools of this machine" in done.stderr


def test_a_task_keeps_the_image_that_it_began_with(user, registry, root):
    reference = registry.push("dev", root, layer(("version", "first")))
    said = user.ag("run", "--image", reference, "true", status=125).stderr
    assert f"Fix: agentguard image pull {reference}" in said
    user.ag("image", "pull", reference, "--name=dev")
    task = user.task("cat /version > seen", "--image=dev")
    assert (task["image"], task["image_digest"]) == ("dev", images(user)["dev"]["digest"])

    registry.push("dev", root, layer(("version", "second")))
    user.ag("image", "pull", reference, "--name=dev")
    assert user.inside("cat /version", "--rm", "--image=dev") == "second"
    user.ag("image", "rm", "dev")
    user.ag("image", "rm", reference)
    assert [one["tasks"] for one in images(user).values()] == [["t"]]
    for command in (["resume", "t"], ["check", "t"], ["fork", "--name=f", "t"]):
        assert user.ag(*command, "--", "cat", "/version").stdout.startswith("first")

    user.ag("rm", "--force", "t", "f")
    assert len(json.loads(user.ag("gc", "--json").stdout)["images"]) == 1
    assert list(user.data.glob("image-store/*/*")) == []


def test_a_directory_becomes_an_image_with_no_kernel_and_commands_add_to_it(user, root, network):
    server = network()
    key = write(root / "etc/key", "secret")
    (root / "home").symlink_to("var/home")
    assert json.loads(user.ag("image", "build", "--name=base", "--from", root, "--json").stdout)["made"] == ["root"]
    script = f"""set -e; id -u; mkdir -m 0 /new; echo added > /new/file; chown 5:5 /new/file; chmod 4755 /new/file
        mkfifo /new/pipe; rm /etc/key; test -z "$API_KEY"; test ! -e {user.repo}
        wget -qO /new/fetched http://other.example.test/package; ! wget -q http://denied.test/"""
    built = user.ag("image", "build", "--name=dev", "--from=base", "--run", script)
    assert ("\n0\n" in built.stderr, "403" in built.stderr, len(server.requests)) == (True, True, 1), built.stderr
    seen = user.inside("cat /new/file; stat -c %a /new/file; ls /new; id -u", "--image=dev", "--rm").split()
    assert (seen[:-1], seen[-1] != "0") == (["added", "755", "fetched", "file"], True)
    assert user.inside("test ! -e /new; cat /etc/key", "--image=base", "--rm") == "secret"

    user.config(f'credentials.K = {{ hosts = ["a.test"], source = "file:{key}" }}')
    assert f"holds {key}, which this task must not see" in user.ag("run", "--image=base", "true", status=125).stderr
    assert (set(images(user)), user.tasks()) == ({"base", "dev"}, [])


@pytest.mark.slow
def test_a_tool_writes_into_the_image_in_a_build_and_elsewhere_in_a_task(user, root):
    install(user, root, "base", env={"GOPATH": "/go", "GEM_HOME": "/bundle", "RUSTUP_HOME": "/rustup"})
    write_both = "mkdir -p ${GOPATH:-~/go}/$0 $GEM_HOME/$0"
    user.ag("image", "build", "--name=dev", "--from=base", "--run", write_both.replace("$0", "built"))
    script = f"{write_both.replace('$0', 'fetched')}; ls /go ${{GEM_PATH%:}}; echo $RUSTUP_HOME"
    assert user.inside(script, "--image=dev").split() == ["/bundle:", "built", "/go:", "built", "/rustup"]


def musl(root):
    loader = next(Path("/lib").glob("ld-musl-*.so.1"), None) or pytest.skip("not installed: musl")
    write(root / "lib" / loader.name, loader.read_bytes(), 0o755)


def glibc(root):
    roots.add(root, need("true"))
    for name in ("lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")


@pytest.mark.slow
@pytest.mark.parametrize("libc", [musl, glibc])
@agents.each_agent
def test_the_users_agent_comes_along(user, root, serve, certificates, agent, libc):
    if agent is agents.AIDER:
        pytest.skip("it needs the host's Python")
    libc(root)
    install(user, root, "dev")
    agents.install(user, agent, serve(Model(f"cp /etc/os-release seen && {agents.COMMIT}"), certificates), certificates)
    assert DONE in user.ag("run", "--name=t", "--image=dev", *agent.start, *agent.one_shot, "Do the work").stdout
    assert user.git("show", "agentguard/t:seen") == "ID=test-image"


@pytest.mark.slow
def test_which_agent_runs_or_why_none_does(user, root):
    glibc(root)
    install(user, root, "dev")
    write(user.home / ".config/agentguard/profiles/mine.toml", 'agent.command = "mine"')
    package = user.home / "npm/lib/node_modules/mine"
    write(package / "child.js", "console.log('forked', require('fs').readFileSync('/etc/os-release', 'utf8'))")
    write(package / ".npmrc", "a token")
    main = (
        "require('child_process').fork(__dirname + '/child.js'); console.log(require('fs').readdirSync(__dirname) + '')"
    )
    write(package / "main.js", f"#!/usr/bin/env node\n{main}", 0o755)
    (program := user.home / "npm/bin/mine").parent.mkdir()
    program.symlink_to(package / "main.js")
    user.add_to_path(program.parent, Path(need("node")).parent)
    for word in ("mine", program):
        assert user.ag("run", "--image=dev", word).stdout.split() == ["child.js,main.js", "forked", "ID=test-image"]

    write(package / "main.js", "#!/usr/bin/python3\n")
    said = user.ag("run", "--image=dev", "mine", status=127).stderr
    assert "neither a native program nor a script for Node" in said and "--from dev --run" in said
    write(root / "bin/mine", "#!/bin/sh\necho its own", 0o755)
    install(user, root, "dev")
    assert user.ag("run", "--image=dev", "mine").stdout == "its own\n"
    shutil.rmtree(root / "bin")
    install(user, root, "dev")
    assert "has no /bin/sh" in user.ag("run", "--image=dev", "true", status=125).stderr


@pytest.mark.slow
def test_an_environment_of_the_hosts_python_is_left_out_and_said_once(user, root):
    install(user, root, "dev")
    user.commit({".gitignore": ".venv\nnode_modules\n"})
    user.sh("python3 -m venv --without-pip .venv; mkdir node_modules; touch node_modules/a")
    said = [user.ag("run", "--image=dev", "sh", "-ec", "test ! -e .venv; test -e node_modules/a") for _ in range(2)]
    assert ["the environment .venv" in one.stderr for one in said] == [True, False]


@pytest.mark.slow
def test_a_missing_image_a_wrong_source_and_a_build_that_takes_too_long_are_named(user, root):
    def of_doctor():
        checks = json.loads(user.ag("doctor", "--json", status=None).stdout)["checks"]
        return [(one["status"], one["fix"]) for one in checks if one["name"] == "image"]

    user.config('image = "dev"\nimages.timeout = "20s"')
    assert of_doctor() == [("failed", "agentguard image pull dev")]
    cases = {
        "Fix: agentguard image pull debian:12": ["--from=debian:12"],
        "the root has no sh": ["--from=src"],
        "as a tarball": ["--from=README"],
        "--run needs an image": ["--run=true"],
        "a limit has ended the build": ["--from", root, "--run=sleep 600"],
    }
    for says, flags in cases.items():
        assert says in user.ag("image", "build", "--name=dev", *flags, status=125).stderr
    assert images(user) == {}
    user.call("tar", "cJf", tarball := user.place / "root.tar.xz", "-C", root, ".")
    user.ag("image", "build", "--name=dev", "--from", tarball)
    assert of_doctor() == [("ok", "")]
    assert "(sha256:" in user.ag("show", user.task("true")["name"]).stdout


@pytest.mark.slow
def test_a_repositorys_image_needs_trust_and_a_failed_build_changes_nothing(user, root):
    write(root / "version", "")
    install(user, root, "dev")
    user.commit({".agentguard.toml": 'image = "dev"'})
    assert "Ignored: image" in user.ag("run", "--rm", "test", "!", "-e", "/version").stderr
    user.ag("trust", "--yes")
    user.ag("run", "--rm", "--image=none", "test", "!", "-e", "/version")
    failed = user.ag("image", "build", "--name=dev", "--from=dev", "--run", "rm /version; exit 7", status=125)
    assert "status 7" in failed.stderr
    user.ag("run", "--rm", "test", "-e", "/version")
