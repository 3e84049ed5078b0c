"""Names the files whose content git-annex or DVC keeps outside git's objects."""

import os
import re
import shlex

from agentguard.daemon.planning.project.setup import Project, ProjectSetup, read_small
from agentguard.protocol.left_out import LeftOut

_DVC_PATH = re.compile(r"^[ -]*path: *(.+?)\s*$", re.MULTILINE)
_MAX_NAMED = 5


def add(project: Project, setup: ProjectSetup) -> None:
    if os.path.isdir(os.path.join(project.repository.common_dir, "annex/objects")):
        why = "it is in your git directory, so the task has only links and pointer files"
        fix = "copy what it needs to an ignored directory (cp -L), and --carry that"
        setup.left_out.append(LeftOut("the content of git-annex's files", why, fix))
    if not os.path.isdir(os.path.join(project.root, ".dvc")):
        return
    of_pipeline = set(_DVC_PATH.findall(read_small(os.path.join(project.root, "dvc.lock")) or ""))
    outputs = [
        path
        for path in project.ignored
        if (path in of_pipeline or os.path.isfile(f"{project.root}/{path}.dvc")) and not project.is_carried(path)
    ]
    if outputs:
        named = outputs[:_MAX_NAMED]
        what = ", ".join(named) + f" and {len(outputs) - len(named)} more" * (outputs != named)
        fix = " ".join(f"--carry {shlex.quote(path)}" for path in named)
        setup.left_out.append(LeftOut(what, "DVC keeps that data, and git ignores it", fix))
