"""Where `--docker` cannot work, it is refused with the fix."""

import pytest

from support.backends import choose
from support.user import write


def test_only_a_microvm_takes_it_and_a_repository_needs_trust_to_ask(user):
    for flags in ([], ["--backend=gvisor"]):
        said = user.ag("run", "--docker", *flags, "true", status=125).stderr
        assert "Fix: Add --backend microvm" in said
    assert user.tasks() == []

    write(user.repo / ".agentguard.toml", "docker = true\n")
    failing = "echo Cannot connect to the Docker daemon at unix:///var/run/docker.sock. >&2; exit 1"
    said = user.ag("run", "--name=t", "sh", "-c", failing, status=1).stderr
    assert ("Ignored: docker" in said, "--backend microvm --docker" in said) == (True, True), said
    assert user.show("t")["docker"] is False
    user.ag("trust", "--yes")
    assert "which the jail back end lacks" in user.ag("run", "true", status=125).stderr


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_an_image_without_the_modules_or_the_engine_says_how_to_get_them(image, user):
    choose(user, "qemu", image)
    command = f"agentguard image build --from {image.root} --kernel {image.kernel}"
    said = user.ag("run", "--docker", "true", status=125).stderr
    assert "lacks dockerd, containerd, runc, iptables." in said
    assert f"Fix: Install docker.io in {image.root}, and then: {command}" in said

    (marker,) = user.data.glob("images/default/kernel-*/docker-lacking")
    marker.unlink()  # as in an image of an earlier release
    said = user.ag("run", "--docker", "true", status=125).stderr
    assert f"built without the kernel modules that Docker needs.\n  Fix: {command}" in said
    assert user.inside("grep -c veth /proc/modules || true; grep CapPrm /proc/1/status") == "0\nCapPrm:\t" + "0" * 16

    marker.write_text("veth")
    assert "lacks modules that Docker needs: veth" in user.ag("run", "--docker", "true", status=125).stderr
