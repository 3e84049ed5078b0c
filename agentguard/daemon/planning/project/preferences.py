"""Copies the git settings that only change how git talks and works for its user.

They go into the task's ~/.gitconfig, which the git that exports its work does not read.
"""

import os
import re

from agentguard import paths
from agentguard.daemon.planning.project import scripts
from agentguard.daemon.planning.project.setup import Project, ProjectSetup, read_small
from agentguard.protocol.left_out import LeftOut

_PREFERENCE = re.compile(
    r"""(alias|pretty|advice|status|log|grep|blame|apply|am|stash|column|versionsort|trailer|hooks|secrets)\..+
    | core\.(safecrlf|commentstring|longpaths)
    | commit\.(verbose|cleanup|status) | format\.(pretty|signoff|subjectprefix) | (branch|tag)\.sort
    | branch\.(autosetupmerge|autosetuprebase) | checkout\.defaultremote | fetch\.(prunetags|all)
    | diff\.(context|indentheuristic|mnemonicprefix|noprefix|renamelimit|submodule|.+\.(x?funcname|wordregex|binary))
    | merge\.(log|renames|renamelimit|renormalize|stat|autostash|.+\.(name|recursive))
    | rebase\.(abbreviatecommands|missingcommitscheck|forkpoint|rebasemerges|stat) | rerere\.autoupdate
    | gitflow\..+ | gerrit\.createchangeid
    """,
    re.VERBOSE,
)
# These would have git look for a key, or for a file, and fail.
_NEEDS_MORE = re.compile(r"log\.showsignature|blame\.ignorerevsfile")
_TEMPLATE = ".config/git/commit-template"


def add(project: Project, setup: ProjectSetup) -> None:
    for _, key, value in project.repository.config:
        if not _PREFERENCE.fullmatch(key) or (_NEEDS_MORE.fullmatch(key) and not _is_tracked_file(project, value)):
            continue
        is_for_a_hook = key.startswith(("hooks.", "secrets."))
        is_secret = is_for_a_hook and (scripts.is_opaque(value) or scripts.SECRET_NAME.search(key.rpartition(".")[2]))
        if is_secret or key == "secrets.providers" or scripts.without_secrets(project, value)[0] != value:
            setup.left_out.append(LeftOut(f"the git setting {key}", "it seems to hold or to read a secret"))
        else:
            setup.preferences.append((key, value))
    if template := project.repository.setting("commit.template"):
        path = os.path.join(project.root, paths.expand(template, project.env))
        if inside := project.relative(path):
            setup.config += [("commit.template", inside)] if _is_tracked_file(project, inside) else []
        elif not project.is_secret_place(os.path.realpath(path)) and (text := read_small(path)):
            setup.home_files[_TEMPLATE] = scripts.without_secrets(project, text)[0]
            setup.preferences.append(("commit.template", f"~/{_TEMPLATE}"))


def _is_tracked_file(project: Project, path: str) -> bool:
    return not os.path.isabs(path) and os.path.isfile(f"{project.root}/{path}") and path not in project.ignored
