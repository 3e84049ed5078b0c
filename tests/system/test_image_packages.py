"""`image build --run`, with the real apt and dpkg."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import isolation
from support.servers import OTHER
from support.user import need, write

_DEBIAN = isolation.CHECKOUT / ".venv/debian-root.tar"
_POSTINST = """#!/bin/sh -e
useradd --system --user-group service
install -d -o service -g service -m 750 /var/lib/service
su -s /bin/sh service -c 'echo set up > /var/lib/service/state'
"""


@pytest.fixture(scope="session")
def debian():
    """A tarball of Debian's smallest system, with the owners and the devices that debootstrap gives it."""
    if not _DEBIAN.exists():
        if not isolation.STARTED_AS_ROOT:
            pytest.skip("debootstrap needs root, once")
        sources = subprocess.getoutput("apt-get indextargets --format '$(RELEASE) $(REPO_URI)' 'Identifier: Packages'")
        release, mirror = min((line.split() for line in sources.splitlines()), key=lambda words: len(words[0]))
        with tempfile.TemporaryDirectory(dir=_DEBIAN.parent) as root:
            os.chmod(root, 0o755)
            command = [need("debootstrap", "/usr/sbin"), "--variant=minbase", release, root, mirror]
            isolation.with_network(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
            shutil.rmtree(Path(root, "var/cache/apt/archives"))
            subprocess.run(["tar", "cf", f"{_DEBIAN}.new", "-C", root, "."], check=True)
        os.rename(f"{_DEBIAN}.new", _DEBIAN)
    return _DEBIAN


def make_mirror(user):
    """A flat repository, with a package that has a user of its own and depends on another."""
    packages = {
        "library": {"usr/lib/library/setting": ("only root reads this", 0o440)},
        "service": {"usr/bin/service-tool": ("#!/bin/sh\ncat /var/lib/service/state", 0o4755)},
    }
    packages["service"]["DEBIAN/postinst"] = _POSTINST, 0o755
    (mirror := user.place / "mirror").mkdir()
    index = ""
    for name, files in packages.items():
        control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: Ada\nDescription: a test\n"
        control += "Depends: library\n" * (name != "library")
        for path, (text, mode) in (files | {"DEBIAN/control": (control, 0o644)}).items():
            write(user.place / name / path, text, mode)
        user.call(need("dpkg-deb"), "--build", user.place / name, deb := mirror / f"{name}.deb")
        index += f"{control}Filename: ./{deb.name}\nSize: {deb.stat().st_size}\n"
        index += f"SHA256: {hashlib.sha256(deb.read_bytes()).hexdigest()}\n\n"
    write(mirror / "Packages", index)
    return mirror


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_apt_installs_packages_into_a_pulled_debian(debian, user, registry, network):
    mirror = make_mirror(user)

    def serve_file(exchange):
        file = mirror / os.path.basename(exchange.path)
        exchange.reply(file.read_bytes()) if file.is_file() else exchange.reply("", 404)

    server = network(serve_file)
    user.ag("image", "pull", reference := registry.push("debian", debian.read_bytes(), compress=bytes))
    sources = f"echo 'deb [trusted=yes] https://{OTHER}/ ./' > /etc/apt/sources.list"
    install = "apt-get update && apt-get install -y service"
    said = user.ag("image", "build", "--name=dev", "--from", reference, "--run", sources, "--run", install).stderr
    assert "Setting up service" in said and "W: " not in said, said
    assert "service.deb" in {os.path.basename(one.path) for one in server.requests}
    script = (
        "service-tool; stat -c %a /usr/bin/service-tool; dpkg --audit; touch work; git add work; git commit -qm done"
    )
    assert user.inside(script, "--image=dev", "--name=t") == "set up\n755"
    assert "work" in user.files_on("agentguard/t")
    assert "service-tool" in user.ag("run", "--image", reference, "service-tool", status=127).stderr
