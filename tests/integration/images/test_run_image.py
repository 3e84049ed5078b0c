"""`run --image`."""

from support import registry as images


def test_a_task_has_the_image_as_its_system(user, registry):
    root = images.busybox_root(user.place / "root", "git")
    registry.push("a", root)
    digest = images.install(user, root, "dev", env={"FROM_IMAGE": "yes"})
    said = user.inside(
        "cat /etc/os-release; echo $FROM_IMAGE; test ! -e /usr/bin/python3; touch work", "--image=dev", "--name=t"
    )
    assert said == "ID=test-image\nyes"
    assert "work" in user.files_on("agentguard/t")
    assert (user.show("t")["image"], user.show("t")["image_digest"]) == ("dev", digest)
