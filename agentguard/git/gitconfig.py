"""Builds a task's git configuration: the user's identity, remotes and preferences.

Only the keys listed below are copied here, and none of them runs a program or holds a secret. Hooks and filters come
from `daemon/planning/project/`.
"""

import contextlib
import itertools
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
_HTTP = ("https://", "http://")
_FALLBACK_IDENTITY = (("user.name", "agentguard"), ("user.email", "agentguard@localhost"))


def render(settings: Iterable[tuple[str, str]]) -> str:
    """Write settings as the text of a config file, with no secret in any address."""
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


def _rewrites(repository: Repository) -> list[tuple[str, str, str]]:
    """List the user's `url.BASE.insteadOf` and `pushInsteadOf` as base, variable and prefix, without secrets.

    One that turns HTTPS into ssh or only adds a token is dropped, since a task's credentials go over HTTPS.
    """
    found = []
    for _, key, value in repository.config:
        if match := re.fullmatch(r"url\.(.+)\.((?:push)?insteadof)", key):
            base, prefix = without_secrets(match[1]), without_secrets(value)
            for host, form in itertools.product(FORGES, SSH_FORMS):
                if base.startswith(start := form.format(host)):
                    base = f"https://{host}/{base.removeprefix(start)}"
            leaves_http = prefix.startswith(_HTTP) and not base.startswith(_HTTP)
            if prefix and base != prefix and "::" not in base.partition("[")[0] and not leaves_http:
                found.append((base, match[2], prefix))
    return found


def _rewritten(url: str, rewrites: Iterable[tuple[str, str, str]]) -> set[str]:
    """Return the addresses that git fetches from and pushes to for a URL. The longest prefix wins."""
    matching = sorted((one for one in rewrites if url.startswith(one[2])), key=lambda one: -len(one[2]))
    first = {variable: base + url.removeprefix(prefix) for base, variable, prefix in reversed(matching)}
    return {first.get("insteadof", url), *first.values()}


def home_files(
    repository: Repository,
    keys: Iterable[tuple[str, str]],
    to_ssh: Sequence[tuple[str, str]] = (),
    preferences: Iterable[tuple[str, str]] = (),
) -> dict[str, str]:
    """Return the task's ~/.gitconfig: the identity, preferences, rewrites of addresses and credential helpers.

    The identity is repeated here for repositories that the task creates. `keys` has each host that has a credential,
    with the variable that holds the placeholder. `to_ssh` has the rewrites of the addresses that go over SSH.
    """
    own = [(f"url.{base}.{variable}", prefix) for base, variable, prefix in _rewrites(repository)]
    rewrites = [*to_ssh, *own, *ssh_remotes.whole_forges(to_ssh)]  # of two equal prefixes, the first counts
    return {".gitconfig": render([*_identity(repository), *preferences, *rewrites]) + credential_helpers(keys)}


def credential_helpers(keys: Iterable[tuple[str, str]]) -> str:
    """Return the settings by which git sends each host the placeholder that is in its variable."""
    # GitHub wants this name with an app's token, and other forges take any.
    helper = '!f() {{ test "$1" != get || printf "username=x-access-token\\npassword=%s\\n" "${}"; }}; f'
    return render((f"credential.https://{host}.helper", helper.format(variable)) for host, variable in keys)


def remote_hosts(repository: Repository) -> list[str]:
    """List each `HOST:PORT` at which the task would reach a remote over HTTP."""
    found = []
    given = (one.value for one in repository.config if re.fullmatch(r"remote\..+\.(push)?url", one.key))
    rewrites = _rewrites(repository)
    for url in (url for one in given for url in _rewritten(without_secrets(one), rewrites)):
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
    ignore_file = os.path.join(repository.root, paths.expand(ignore_file, env))
    ignore_files = (
        os.devnull if _passes_link_of_checkout(repository, env, ignore_file) else ignore_file,
        os.path.join(repository.common_dir, "info/exclude"),
    )
    return {
        "config": render([*_FIXED, *_identity(repository), *habits, *filters]),
        "info/exclude": "".join(read_optional(path).rstrip("\n") + "\n" for path in ignore_files) + ignored,
        **{name: f"ref: {target}\n" for name, target in repository.symbolic_refs.items()},
    }


def _passes_link_of_checkout(repository: Repository, env: Mapping[str, str], path: str) -> bool:
    """Tell whether a commit may have chosen where a path leads. HOME's own links are the user's."""
    if paths.is_within(os.path.realpath(paths.home(env)), repository.root):
        return False
    links = (link for link in paths.link_chain(path)[:-1] if not paths.is_within(link, repository.common_dir))
    return any(paths.is_within(link, repository.root) for link in links)


def attribute_files(repository: Repository, env: Mapping[str, str]) -> tuple[str, str]:
    """Return the paths of the repository's `info/attributes` and of the user's own attributes file."""
    own = repository.setting("core.attributesfile") or os.path.join(
        paths.xdg(env, "XDG_CONFIG_HOME", ".config"), "git/attributes"
    )
    return os.path.join(repository.common_dir, "info/attributes"), os.path.join(repository.root, paths.expand(own, env))


def with_checkout_settings(
    files: Mapping[str, str], repository: Repository, env: Mapping[str, str], *, sparse: bool
) -> dict[str, str]:
    """Add to `git_files` what decides which files a checkout writes, and how: attributes and sparse patterns."""
    added, settings = {}, []
    info, own = attribute_files(repository, env)
    if text := read_optional(info):
        added["info/attributes"] = text
    if paths.is_within(own, repository.root) and not paths.is_within(own, repository.common_dir):
        settings.append(("core.attributesFile", own))  # the task's own copy: it may be a link that the repository has
    elif text := read_optional(own):
        added["info/user-attributes"] = text
        settings.append(("core.attributesFile", os.path.join(repository.root, ".git/info/user-attributes")))
    if sparse and _is_true(repository.setting("core.sparsecheckout")):
        # Each linked worktree has its own patterns, and a file `.git` that says where.
        git_dir = read_optional(f"{repository.root}/.git").removeprefix("gitdir: ").rstrip("\r\n") or ".git"
        if text := read_optional(os.path.join(repository.root, git_dir, "info/sparse-checkout")):
            added["info/sparse-checkout"] = text
            is_cone = _is_true(repository.setting("core.sparsecheckoutcone"))
            settings += [("core.sparseCheckout", "true"), ("core.sparseCheckoutCone", str(is_cone).lower())]
    return {**files, **added, "config": files["config"] + render(settings)}


def _is_true(value: str | None) -> bool:
    return (value or "").lower() in ("true", "yes", "on", "1")
