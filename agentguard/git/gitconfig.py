"""Builds a task's git configuration: the user's identity, remotes and preferences.

Only the keys listed below are copied, and none of them runs a program or holds a secret.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from agentguard import paths
from agentguard.git import lfs, ssh_remotes
from agentguard.git.repository import Repository, read_optional
from agentguard.git.ssh_remotes import FORGES, SSH_FORMS
from agentguard.guest.remote_urls import URL_VARIABLES, quoted, without_secrets
from agentguard.policy.hosts import parse_target

_IDENTITY = re.compile(r"(user|author|committer)\.(name|email)|init\.defaultbranch")
_HARMLESS = re.compile(
    r"""core\.(autocrlf|eol|whitespace|quotepath|abbrev|commentchar)
    | i18n\.(commitencoding|logoutputencoding)
    | (pull\.(rebase|ff) | push\.(default|autosetupremote|followtags) | fetch\.prune)
    | (merge\.(conflictstyle|ff) | rebase\.(autostash|autosquash|updaterefs) | rerere\.enabled)
    | submodule\.(active | .+\.(url|active))
    | diff\.(algorithm|renames)
    | remote\.(pushdefault | .+\.(url|pushurl|fetch|tagopt|promisor|partialclonefilter))
    | branch\..+\.(remote|pushremote|merge|rebase)
    """,
    re.VERBOSE,
)
_FIXED = (
    ("core.repositoryformatversion", "0"),
    ("core.filemode", "true"),
    ("core.bare", "false"),
    ("core.logallrefupdates", "true"),
    # Background maintenance would be killed halfway when the task ends.
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
)
_FALLBACK_IDENTITY = (("user.name", "agentguard"), ("user.email", "agentguard@localhost"))


def _render(settings: Iterable[tuple[str, str]]) -> str:
    text, open_section = "", None
    for key, value in settings:
        if (section := key.rpartition(".")[0]) != open_section:
            name, _, subsection = section.partition(".")
            text += f"[{name} {quoted(without_secrets(subsection))}]\n" if subsection else f"[{name}]\n"
            open_section = section
        variable = key.rpartition(".")[2]
        text += f"\t{variable} = {quoted(without_secrets(value) if variable in URL_VARIABLES else value)}\n"
    return text


def _identity(repository: Repository) -> list[tuple[str, str]]:
    found = ((one.key, one.value) for one in repository.config if one.value and _IDENTITY.fullmatch(one.key))
    return list({**dict(_FALLBACK_IDENTITY), **dict(found)}.items())


def home_files(
    repository: Repository, keys: Iterable[tuple[str, str]], to_ssh: Sequence[tuple[str, str]] = ()
) -> dict[str, str]:
    """Return the task's ~/.gitconfig: the identity, rewrites of addresses and credential helpers.

    The identity is repeated here for repositories that the task creates. `keys` has each host that has a credential,
    with the variable that holds the placeholder. `to_ssh` has the rewrites of the addresses that go over SSH.
    """
    rewrites = [*ssh_remotes.whole_forges(to_ssh), *to_ssh]
    return {".gitconfig": _render([*_identity(repository), *rewrites]) + credential_helpers(keys)}


def credential_helpers(keys: Iterable[tuple[str, str]]) -> str:
    """Return the settings by which git sends each host the placeholder that is in its variable."""
    # GitHub wants this name with an app's token, and other forges take any.
    helper = '!f() {{ test "$1" != get || printf "username=x-access-token\\npassword=%s\\n" "${}"; }}; f'
    return _render((f"credential.https://{host}.helper", helper.format(variable)) for host, variable in keys)


def remote_hosts(repository: Repository) -> list[str]:
    """List each `HOST:PORT` at which the task would reach a remote over HTTP."""
    found = []
    for url in (one.value for one in repository.config if re.fullmatch(r"remote\..+\.(push)?url", one.key)):
        found += [f"{host}:443" for host in FORGES if url.startswith(tuple(form.format(host) for form in SSH_FORMS))]
        if match := re.match(r"http(s?)://([^/]+)", without_secrets(url)):
            with contextlib.suppress(ValueError):
                found.append(str(parse_target(match[2], 443 if match[1] else 80)))
    return sorted(set(found))


def ignore_pattern(path: str) -> str:
    """Return the gitignore pattern for exactly this path from the root."""
    return "/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", path).replace("\n", "?")


def git_files(
    repository: Repository, env: Mapping[str, str], *, carried: Iterable[str] = (), exclude: Iterable[str] = ()
) -> dict[str, str]:
    """Return the files to write in the task's git directory, by path. They make git ignore `carried` and `exclude`."""
    ignored = "".join(f"{pattern}\n" for pattern in (*exclude, *map(ignore_pattern, carried)))
    filters = lfs.FILTER if lfs.is_available(repository) else ()
    habits = [(one.key, one.value) for one in repository.config if _HARMLESS.fullmatch(one.key)]
    ignore_file = repository.setting("core.excludesfile") or os.path.join(
        paths.xdg(env, "XDG_CONFIG_HOME", ".config"), "git/ignore"
    )
    ignore_files = (
        os.path.join(repository.root, paths.expand(ignore_file, env)),
        os.path.join(repository.common_dir, "info/exclude"),
    )
    return {
        "config": _render([*_FIXED, *_identity(repository), *habits, *filters]),
        "info/exclude": "".join(read_optional(path).rstrip("\n") + "\n" for path in ignore_files) + ignored,
        **{name: f"ref: {target}\n" for name, target in repository.symbolic_refs.items()},
    }
