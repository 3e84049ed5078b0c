"""P2: a task writes nothing that the host will use. Each canary is first reached from outside."""

import pytest

from support.canaries import READ_ONLY, only_outside
from support.user import write

pytestmark = pytest.mark.parametrize("started_by", ["user", "root"])


def test_p2_writes_outside_the_worktree_reach_nothing(user):
    tool = write(user.home / "bin/tool", "#!/bin/sh\n", 0o755)
    data = write(user.home / "data/file", "original")
    user.add_to_path(tool.parent)
    user.config('filesystem.read = ["~/data"]')
    for path in (tool, data):
        for attempt in (
            f"echo >> {path}",
            f"chmod u+x {path}",
            f"touch {path.parent}/new && rm {path.parent}/new",
        ):
            only_outside(user, attempt, READ_ONLY)
    user.inside(f"echo evil >> ~/.gitconfig; echo evil > ~/.bashrc; echo evil > {user.place}/x || :")
    assert "evil" not in (user.home / ".gitconfig").read_text()
    assert not (user.home / ".bashrc").exists()
    assert not (user.place / "x").exists()


def test_p2_the_history_and_the_kernels_knobs_are_read_only(user):
    writable = user.inside(
        "for f in $(cat .git/objects/info/alternates)/pack/* /usr/bin /etc /etc/passwd / /dev /proc/sys/kernel/*"
        " /proc/sysrq-trigger; do if test -w $f; then echo $f; fi; done; test -w . && echo worktree"
    )
    assert writable == "worktree"
    # Root owns these. Setting the mode that they have shows whether it could, and harms nothing.
    assert user.inside("for f in /dev/null /proc/version; do chmod $(stat -c %a $f) $f && echo $f || :; done") == ""


def test_p2_a_planted_hook_runs_inside_and_never_on_the_host(user):
    marker = user.place / "fired"
    hook = f"#!/bin/sh\\necho fired; touch {marker}\\n"
    user.git("config", "core.hooksPath", "tools/hooks")
    output = user.inside(
        f"mkdir -p tools/hooks; printf '{hook}' > tools/hooks/post-checkout; chmod +x tools/hooks/*;"
        "cp tools/hooks/* .git/hooks; git config core.fsmonitor tools/hooks/post-checkout;"
        "echo ok > ok; git checkout -q -b side 2>&1",
        "--name=t",
    )
    assert "fired" in output
    user.git("checkout", "agentguard/t")
    assert (user.repo / "ok").exists()
    assert not marker.exists()
    assert user.show("t")["held"] == ["tools/hooks/post-checkout"]
    # The same file does fire when nothing stands in its way.
    user.sh(
        f"mkdir -p tools/hooks; printf '{hook}' > tools/hooks/post-checkout; chmod +x tools/hooks/*; git checkout main"
    )
    assert marker.exists()
