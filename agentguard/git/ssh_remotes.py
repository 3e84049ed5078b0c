"""Finds the remotes that the user's git reaches over SSH, and how it runs ssh."""

import contextlib
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from agentguard.git.command import Git
from agentguard.git.repository import Repository, read_config
from agentguard.guest.remote_urls import without_secrets
from agentguard.policy import ssh
from agentguard.policy.hosts import HostPattern
from agentguard.policy.schema import NetworkPolicy

# These serve the same paths over HTTPS, where a credential is used and a public repository needs no key.
FORGES = ("github.com", "gitlab.com")
SSH_FORMS = ("git@{}:", "ssh://git@{}/", "ssh://git@{}:22/")

# No terminal, and nothing of the user's is forwarded, whatever their ssh config says of this host.
_OPENSSH_OPTIONS = ("-T", "-a", "-x", "-oClearAllForwardings=yes", "-oTunnel=no", "-oPermitLocalCommand=no")
_PUTTY = ("plink", "putty", "tortoiseplink")


class SshRemotes(NamedTuple):
    """The remotes that a task reaches with the user's ssh, and the git settings that send it there."""

    urls: list[str]
    rewrites: list[tuple[str, str]]


def _rewritten(repository: Repository, url: str, variable: str) -> str | None:
    """Apply the longest of the user's `url.BASE.insteadOf` or `pushInsteadOf`, as git does."""
    found = [
        (len(one.value), one.key[4 : -len(variable) - 1] + url[len(one.value) :])
        for one in repository.config
        if one.key.startswith("url.") and one.key.endswith(f".{variable}") and url.startswith(one.value)
    ]
    return max(found, key=lambda one: one[0])[1] if found else None


def _addresses(repository: Repository) -> Iterator[tuple[str, str, str]]:
    """Yield each remote's address as it is written, as the user's git reads it, and the variable that says so."""
    for one in repository.config:
        if match := re.fullmatch(r"remote\..+\.(push)?url", one.key):
            yield one.value, _rewritten(repository, one.value, "insteadof") or one.value, "insteadOf"
            if not match[1] and (pushed_to := _rewritten(repository, one.value, "pushinsteadof")):
                yield one.value, pushed_to, "pushInsteadOf"


def _https_host(url: str) -> str | None:
    """Return the host at which a task can reach an address over HTTPS."""
    if match := re.match(r"https://([^/:]+)", url):
        return match[1].lower()
    return next((host for host in FORGES if url.startswith(tuple(form.format(host) for form in SSH_FORMS))), None)


def find(repository: Repository | None, network: NetworkPolicy, credential_hosts: Iterable[str]) -> SshRemotes:
    """Find the SSH remotes. One that a credential reaches over HTTPS stays there."""
    found, keyed = SshRemotes([], []), list(map(HostPattern.parse, credential_hosts))
    for written, url, variable in _addresses(repository) if repository and network.ssh_remotes else ():
        written, url = without_secrets(written), without_secrets(url)  # noqa: PLW2901
        if (host := _https_host(written)) and any(pattern.covers(host) for pattern in keyed):
            continue
        with contextlib.suppress(ValueError):
            ssh.parse_url(url)
            found.urls.append(url)
            found.rewrites.extend([(f"url.{url}.{variable}", written)] * bool(host or url != written))
    for named in map(ssh.parse_url, network.ssh):
        # A longer prefix than the forge's own wins, and this one changes nothing.
        start = named.path.removeprefix("/").removesuffix(".git").partition("*")[0]
        prefixes = (form.format(named.host) + start for form in SSH_FORMS if named.host in FORGES)
        found.rewrites.extend((f"url.{prefix}.insteadOf", prefix) for prefix in prefixes)
    return found


def whole_forges(rewrites: Collection[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return the settings that send the forges' SSH addresses to HTTPS, but for prefixes that `rewrites` has."""
    taken = {prefix for key, prefix in rewrites if key.endswith(".insteadOf")}
    every = ((f"url.https://{host}/.insteadOf", form.format(host)) for host in FORGES for form in SSH_FORMS)
    return [one for one in every if one[1] not in taken]


def command(git: Git, repository: ssh.SshRepository, service: ssh.Service, *, has_version: bool) -> list[str]:
    """Return the command by which the user's git would reach a service. `has_version` sends GIT_PROTOCOL along."""
    config = {one.key: one.value for one in read_config(git)}
    line = git.env.get("GIT_SSH_COMMAND") or config.get("core.sshcommand") or shlex.quote(git.env.get("GIT_SSH", "ssh"))
    program = line.split()[0].strip("'\"").rpartition("/")[2].lower() if line.strip() else ""
    variant = git.env.get("GIT_SSH_VARIANT") or config.get("ssh.variant", "auto")
    variant = program if variant == "auto" else variant
    options = [] if variant in (*_PUTTY, "simple") else [*_OPENSSH_OPTIONS, *["-oSendEnv=GIT_PROTOCOL"] * has_version]
    options += ["-P" if variant in _PUTTY else "-p", str(repository.port)] if repository.port else []
    path = re.sub("['!]", r"'\\\g<0>'", repository.path)  # git-shell takes only git's own quoting
    return ["/bin/sh", "-c", f'{line} "$@"', "ssh", *options, repository.destination, f"{service} '{path}'"]
