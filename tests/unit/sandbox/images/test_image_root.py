from agentguard.sandbox.mounts import image_root
from agentguard.sandbox.spec import Mount, MountKind

from support.user import write


def test_an_images_links_lead_nowhere_on_the_host(place):
    outside, root = write(place / "outside/file", "", 0o755), place / "root"
    write(root / "usr/bin/tool", "", 0o755)
    for name, target in {"abs": outside.parent, "up": "../outside", "loop": "loop", "bin": "/../usr/bin"}.items():
        (root / name).symlink_to(target)
    assert [(root / name / "file").exists() for name in ("abs", "up")] == [True, True]
    assert [image_root.has_file(str(root), f"/{name}/file") for name in ("abs", "up", "loop")] == [False] * 3
    assert image_root.which(str(root), "tool", "/abs:.:/bin") == "/bin/tool"
    shown = image_root.below(str(root), [Mount(MountKind.VOLUME, "/abs/inner", "v")])
    assert {one.path: one.kind for one in shown} == {"/usr": "show", "/up": "link", "/loop": "link", "/bin": "link"}


def test_mounts_follow_an_images_links_but_never_into_the_sandboxs_own(place):
    write(place / "var/home/file", "")
    write(place / "run/agentguard/forged", "")
    for name, target in {"home": "var/home", "work": "/run/agentguard", "lib": "usr/lib"}.items():
        (place / name).symlink_to(target)
    wanted = [Mount(MountKind.VOLUME, "/home/me"), Mount(MountKind.VOLUME, "/work/a"), Mount(MountKind.SYMLINK, "/lib")]
    entries = list(image_root.fitted(str(place), wanted))
    assert [one.path for one in entries] == ["/var/home/me", "/work/a"]
    assert {one.path for one in image_root.below(str(place), entries)} == {"/home", "/lib", "/var/home/file"}
