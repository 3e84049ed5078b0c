"""A microVM image with one of Debian's Docker engines, and a loopback registry that stands in for Docker Hub."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from agentguard.paths import TIMEOUT_SCALE_VARIABLE

from support import debian, isolation, registry, roots
from support.backends import choose
from support.servers import API, OTHER, Certificates, Server, hello
from support.user import SYSTEM_PATH, User, need, write

HUB, PRIVATE, DENIED = "registry-1.docker.io", "registry.example.test", "denied.example.test"
LOGIN, PASSWORD = "ada", "made-up-password-4f1c9b"
_HTPASSWD = f"{LOGIN}:$2b$04$5BggySH0VIjY9RlqR2MWs.3aKt76tBzEd04omYBsAGuYwwUfF7nmO\n"  # bcrypt, of PASSWORD

_COMMON = "docker.io containerd runc tini iptables libxtables12 libnftnl11 libmnl0 libseccomp2 libsystemd0 libcap2"
_PACKAGES = {
    "bookworm": f"{_COMMON} libdevmapper1.02.1 libudev1 libselinux1 libgcrypt20 libgpg-error0 liblzma5 liblz4-1",
    "trixie": f"{_COMMON} libc6 docker-cli docker-buildx docker-compose",
}
_UNUSED = ("share", "containerd-shim", "containerd-shim-runc-v1", "ctr", "dnet", "ovrouter", "gconv")
_COMPOSE = "usr/libexec/docker/cli-plugins/docker-compose"
# Testcontainers' reaper is an image of Docker Hub's. This has its protocol, and needs the engine's socket as it does.
_REAPER = """curl -fsS --unix-socket /var/run/docker.sock http://engine/_ping || exit
echo ' Started!'
sleep 3600 | nc -l -p 8080"""


def _unpacked(suite):
    return debian.cached(f"docker-{suite}", suite, lambda apt, _, result: apt.unpack(_PACKAGES[suite].split(), result))


def _testcontainers():
    if not (kept := isolation.CHECKOUT / ".venv/testcontainers").exists():
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--python-version",
            _guest_python(),
            "--only-binary=:all:",
        ]
        isolation.with_network(subprocess.run, [*install, "--target", kept, "testcontainers>=4.15,<5"], check=True)
    return kept


def _guest_python():
    return Path("/usr/bin/python3").resolve().name.removeprefix("python")


def _copy_over(source, root):
    """Copy a tree of packages into a root, whose /lib and the like are links."""
    for folder, folders, files in os.walk(source):
        folders[:] = [name for name in folders if name not in _UNUSED]
        (target := root / Path(folder).relative_to(source)).mkdir(parents=True, exist_ok=True)
        for name in set(files) - set(_UNUSED):
            (target / name).unlink(missing_ok=True)
            shutil.copy2(Path(folder, name), target / name, follow_symlinks=False)


@contextlib.contextmanager
def engine_image(suite):
    """Give a user whose image has that release's engine, Compose and Testcontainers. Call it outside `place`."""
    need("mksquashfs", SYSTEM_PATH)
    kernel, engine, compose, library = (
        roots.kernel(),
        _unpacked(suite),
        _unpacked("trixie") / _COMPOSE,
        _testcontainers(),
    )
    with isolation.unprivileged():
        builder = User(Path(tempfile.mkdtemp(prefix="agentguard-image-", dir="/var/tmp")).resolve())
        root = roots.make(builder.place / "root")
        (root / "usr/sbin").mkdir(exist_ok=True)
        (root / "sbin").symlink_to("usr/sbin")
        _copy_over(engine, root)
        (root / "usr/sbin/iptables").symlink_to("xtables-nft-multi")
        write(root / _COMPOSE, compose.read_bytes(), 0o755)
        shutil.copytree(library, root / "usr/lib/python3/dist-packages")
        builder.ag("image", "build", "--from", root, "--kernel", kernel)
        builder.finish()
    try:
        yield builder
    finally:
        isolation.remove_tree(builder.place)


class Services:
    """The registries and the servers that a user's containers meet, all on loopback, and the user's config for them."""

    def __init__(self, user, image, stack):
        self.user = user
        certificates = Certificates(user.place / "certificates", (HUB, PRIVATE, API, OTHER, DENIED))
        tls = (certificates.ca.with_name("cert.pem"), certificates.ca.with_name("key.pem"))
        auth = {"htpasswd": {"realm": "test", "path": str(write(user.place / "htpasswd", _HTPASSWD))}}
        self.hub = stack.enter_context(contextlib.closing(registry.Registry(user.place / "hub", tls=tls)))
        self.private = registry.Registry(user.place / "private", tls=tls, auth=auth)
        stack.enter_context(contextlib.closing(self.private)).log_in(LOGIN, PASSWORD)
        servers = (stack.enter_context(contextlib.closing(Server(hello, certificates))) for _ in range(3))
        self.allowed, self.asked, self.denied = servers

        layer = registry.layer_of(registry.busybox_root(user.place / "base", "curl"))
        self.hub.push_image("library/base", layer, env=["PATH=/usr/bin:/bin"])
        self.private.push_image("team/base", layer, env=["PATH=/usr/bin:/bin", "PRIVATE=yes"])
        self._push_reaper(layer)

        places = {
            f"{HUB}:443": self.hub,
            f"{PRIVATE}:443": self.private,
            f"{API}:443": self.allowed,
            f"{OTHER}:8443": self.asked,
            f"{DENIED}:443": self.denied,
        }
        resolve = ", ".join(f'"{name}" = "{server.address}"' for name, server in places.items())
        choose(user, "qemu", image, snapshot=True)
        write(user.home / ".config/docker/daemon.json", "{}")  # so that this machine's is not read
        user.env |= {"REGISTRY_PASSWORD": PASSWORD, TIMEOUT_SCALE_VARIABLE: "10"}
        user.config(f"""
            approvals.timeout = "5m"
            limits = {{ cpus = 1, memory = "1G" }}
            checkpoints.auto = false
            credentials.REGISTRY_PASSWORD = {{ hosts = ["{PRIVATE}"], source = "env:REGISTRY_PASSWORD" }}
            [network]
            unknown = "ask"
            deny = ["{DENIED}"]
            rules = [{{ host = "{API}", path = "/secret", action = "deny" }}, {{ host = "{API}", action = "allow" }}]
            extra_ca = [{json.dumps(str(certificates.ca))}]
            resolve = {{ {resolve} }}
        """)

    def _push_reaper(self, base):
        """Push the real one if RYUK names its program, and else the stand-in."""
        config, layers = {"Env": ["PATH=/usr/bin:/bin"], "Cmd": ["sh", "-c", _REAPER]}, [base]
        if real := os.environ.get("RYUK"):
            config["Cmd"], layers = ["/ryuk"], [registry.layer(("ryuk", Path(real).read_bytes()))]
        self.hub.push_image("testcontainers/ryuk:0.8.1", *layers, config=config)
