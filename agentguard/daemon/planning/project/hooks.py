"""Brings the repository's git hooks into a task, from `.git/hooks` and from `core.hooksPath`."""

import os
import re
import shlex

from agentguard import paths
from agentguard.daemon.planning.project import pre_commit, scripts
from agentguard.daemon.planning.project.setup import Project, ProjectSetup, read_small
from agentguard.gate.host_setup import links
from agentguard.protocol.left_out import LeftOut

# Those of githooks(5) that run in a clone.
_NAMES = (
    "applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit", "prepare-commit-msg",
    "commit-msg", "post-commit", "pre-rebase", "post-checkout", "post-merge", "pre-push", "reference-transaction",
    "pre-auto-gc", "post-rewrite", "sendemail-validate", "post-index-change",
)  # fmt: skip
_ELSEWHERE = ".git/user-hooks"  # not .git/hooks, to which such a hook often hands over
_SHELL_SUFFIXES = (".sh", ".bash", ".zsh")
_LOCAL_CONFIG = re.compile(r"\.?lefthook-local\.(ya?ml|toml|jsonc?)")
_ANNEX = re.compile(r"\bgit[ -]annex\b")
_MAX_FILES, _MAX_BYTES, _MAX_DEPTH, _MAX_LINKS = 200, 2 * 1024 * 1024, 3, 40


def add(project: Project, setup: ProjectSetup) -> None:
    """Add the hooks, and the files that they need. Where there is no hook, no process is started."""
    default, folder = _folders(project)
    if not project.policy.git.hooks:
        if folder and _hooks_in(folder):
            setup.left_out.append(LeftOut("your git hooks", "git.hooks is false", "git.hooks = true"))
        return
    copier = _HookCopier(project, setup)
    if not folder:
        setup.config.append(("core.hooksPath", os.devnull))
    elif inside := project.relative(folder):
        copier.copy_untracked(inside)
        setup.config.append(("core.hooksPath", inside))
    elif folder != default:
        copier.copy(folder, _ELSEWHERE)
        setup.config.append(("core.hooksPath", os.path.join(project.root, _ELSEWHERE)))
    if folder and not project.relative(default):
        copier.copy(default, ".git/hooks")
    copier.copy_configured()
    copier.finish()


def active(project: Project) -> list[str]:
    """List the hooks that the user's git runs in the checkout."""
    return _hooks_in(folder) if (folder := _folders(project)[1]) else []


def _folders(project: Project) -> tuple[str, str | None]:
    """Return where `.git/hooks` leads, and the directory from which git takes its hooks, if there is one."""
    default = _resolved(project, os.path.join(project.repository.common_dir, "hooks"))
    if (configured := project.repository.setting("core.hookspath")) is None:
        return default, default
    folder = _resolved(project, os.path.normpath(os.path.join(project.root, paths.expand(configured, project.env))))
    return default, folder if configured and (os.path.isdir(folder) or project.relative(folder)) else None


def _resolved(project: Project, path: str) -> str:
    inside = _in_checkout(project, path)
    return os.path.normpath(os.path.join(project.root, inside)) if inside else os.path.realpath(path)


def _in_checkout(project: Project, path: str) -> str | None:
    """Return where a chain of links first enters the checkout. From there on the repository decides its way."""
    for _ in range(_MAX_LINKS):
        if project.relative(path) or not os.path.islink(path):
            break
        path = os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path)))
    return project.relative(path) or project.relative(os.path.realpath(path))


def _hooks_in(folder: str) -> list[str]:
    return [entry.name for entry in links.entries(folder) if entry.name in _NAMES and os.access(entry.path, os.X_OK)]


class _HookCopier:
    def __init__(self, project: Project, setup: ProjectSetup) -> None:
        self._project, self._setup = project, setup
        self._named = scripts.NamedFiles(project)
        self._text = ""  # of all that has been read
        self._own_text = ""  # of the scripts outside the checkout
        self._copied = 0

    def _leave_out(self, path: str, why: str, fix: str = "") -> None:
        self._setup.left_out.append(LeftOut(self._project.abbreviated(path), why, fix))

    def copy(self, folder: str, destination: str) -> None:
        """Copy a directory's hooks, the likes of `pre-commit.d` and `pre-commit.legacy`, and what those mention."""
        if not (hooks := _hooks_in(folder)):
            return
        rest = {entry.name for entry in links.entries(folder) if not entry.name.endswith(".sample")}
        rest -= set(_NAMES).difference(hooks)
        wanted = {name for name in rest if name.startswith(tuple(hooks))}
        while wanted:
            for name in sorted(wanted):
                self._copy_entry(os.path.join(folder, name), f"{destination}/{name}", 0)
            rest -= wanted
            wanted = set(filter(self._is_mentioned, rest))

    def _is_mentioned(self, name: str) -> bool:
        stem = name.removesuffix(".py")
        return bool(re.search(rf"(?<![\w.-]){re.escape(stem)}(\.py)?(?![\w-])", self._text))

    def _copy_entry(self, path: str, destination: str, depth: int) -> None:
        project = self._project
        if os.path.islink(path) and (target := _in_checkout(project, path)):
            self._setup.files[destination] = "link", os.path.join(project.root, target)
            self._text += read_small(path) or ""
            if not project.is_in_worktree(target):
                why = f"it is a link to {target}, which is not committed"
                self._leave_out(path, why, f"commit that, or --carry {shlex.quote(target)}")
        elif os.path.isdir(path) and not os.path.islink(path):
            for entry in links.entries(path) if depth < _MAX_DEPTH else ():
                if not entry.name.endswith(".sample") and entry.name not in (".git", "__pycache__"):
                    self._copy_entry(entry.path, f"{destination}/{entry.name}", depth + 1)
        elif text := self._copy_file(path, destination):
            self._named.follow(text)
            self._own_text += f"\n{text}"

    def _copy_file(self, path: str, destination: str) -> str | None:
        """Copy a script, and return its text. A link is followed only to a program."""
        project, real = self._project, os.path.realpath(path)
        text, is_link = read_small(real), os.path.islink(path)
        is_executable = os.access(real, os.X_OK)
        if (is_link and project.is_secret_place(real)) or any(paths.is_within(real, one) for one in project.hidden):
            self._leave_out(path, "it leads to a known place for credentials")
        elif text is None and scripts.is_program(real) and project.shows_host_paths:
            self._copy_program(path, real, destination)
        elif text is None or not _is_script(path, text, is_executable=is_executable, is_link=is_link):
            self._leave_out(path, "it is among your git hooks, but is not a script and may hold secrets")
        elif _ANNEX.search(text):
            self._leave_out(path, "git-annex does not work in a task")
        elif self._copied >= _MAX_FILES or len(self._text) + len(text) > _MAX_BYTES:
            self._leave_out(os.path.dirname(path), f"hooks are copied up to {_MAX_FILES} files and 2 MiB")
        else:
            cleaned, has_secret = scripts.without_secrets(project, text)
            self._setup.files[destination] = "executable" if is_executable else "file", cleaned
            self._setup.left_out += [scripts.secret_in(project, path)] if has_secret else []
            self._text, self._copied = f"{self._text}\n{text}", self._copied + 1
            return text
        return None

    def _copy_program(self, path: str, real: str, destination: str) -> None:
        if paths.is_within(real, self._project.repository.common_dir) or self._project.relative(real):
            self._leave_out(path, "it is a compiled hook", "move it to a directory on PATH, and link to it")
        else:
            self._setup.programs.append(real)
            self._setup.files[destination] = "link", real

    def copy_untracked(self, folder: str) -> None:
        """Copy the scripts that a hook manager has put into a directory of the checkout, as husky does."""
        project = self._project
        whole = os.path.join(project.root, folder)
        if not project.relative(os.path.realpath(whole)):
            name = project.abbreviated(os.path.realpath(whole))
            self._leave_out(whole, "it is a link out of the repository", f"git config core.hooksPath {name}")
            return
        if not (hooks := _hooks_in(whole)):
            return
        for name in hooks:
            hook = os.path.join(whole, name)
            if project.relative(os.path.realpath(hook)):
                self._text += read_small(hook) or ""
            else:
                self._leave_out(hook, "it is a link out of the repository", "put the script itself there")
        asked = hooks if folder == "." else [folder]
        listing = project.repository.git.run("ls-files", "-z", "--others", "--", *(f":(literal){one}" for one in asked))
        for name in filter(None, listing.split("\0")):
            path = os.path.join(project.root, name)
            if project.is_carried(name) or os.path.basename(name) == ".gitignore" or "__pycache__" in name:
                continue
            if os.path.islink(path):
                self._setup.files[name] = "link", os.readlink(path)
            else:
                self._copy_file(path, name)

    def copy_configured(self) -> None:
        """Copy the hooks that git's configuration defines, as `hook.NAME.command` does from git 2.54 on."""
        for _, key, value in self._project.repository.config:
            if re.fullmatch(r"hook\..+\.(command|event|enabled)", key):
                cleaned, has_secret = scripts.without_secrets(self._project, value)
                self._setup.config.append((key, cleaned))
                self._setup.left_out += [scripts.secret_in(self._project, key)] if has_secret else []
                self._named.follow(value)
                self._text += f"\n{value}"

    def finish(self) -> None:
        """Add what the hooks name, and what their managers keep elsewhere."""
        project = self._project
        self._named.add_to(self._setup, "a git hook")
        if "hook-impl" in self._text:
            pre_commit.add(project, self._setup, self._text, self._own_text)
        for name in filter(_LOCAL_CONFIG.fullmatch, project.ignored) if "lefthook" in self._text else ():
            path = os.path.join(project.root, name)
            if not os.path.islink(path) and (text := read_small(path)):
                cleaned, has_secret = scripts.without_secrets(project, text)
                self._setup.files[name] = "file", cleaned
                self._setup.left_out += [scripts.secret_in(project, path)] if has_secret else []


def _is_script(path: str, text: str, *, is_executable: bool, is_link: bool) -> bool:
    if is_link:
        return is_executable and text.startswith("#!")
    # git runs a hook with sh if it has no #! line. Any other such file may be data, whatever its mode.
    is_hook = is_executable and any(name.startswith(_NAMES) for name in path.split("/")[-2:])
    return is_hook or text.startswith("#!") or path.endswith((*_SHELL_SUFFIXES, *scripts.CODE_SUFFIXES))
