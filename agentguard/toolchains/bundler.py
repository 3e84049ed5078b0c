"""Reads the settings of Bundler and RubyGems, and finds where they keep the project's gems."""

import json
import os
import re
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from agentguard.toolchains import manifests
from agentguard.toolchains.cache import Answer, cached
from agentguard.toolchains.host_env import HostEnv
from agentguard.toolchains.project import listing, text_of
from agentguard.toolchains.settings import IndexSettings, locate, parse_yaml
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_LINE = re.compile(r"""^(BUNDLE_\S+):[ \t]+(["']?)(.*?)\2\s*$""", re.MULTILINE)
_HARMLESS = re.compile(
    r"BUNDLE_(PATH(__SYSTEM)?|WITH|WITHOUT|ONLY|DEPLOYMENT|FROZEN|JOBS|RETRY|GEMFILE|CACHE_(ALL|PATH)|FORCE_RUBY_PLATFORM)"
)
# Other keys with two underscores are settings of a gem or of a command.
_NOT_A_HOST = re.compile(r"BUNDLE_(BUILD|GEM|LOCAL|MIRROR|PATH|GITHUB__HTTPS)(__|$)")
_ENGINES = ("ruby", "jruby", "truffleruby")
_IN_LAYOUT = ("bundler", "cache/bundler")  # checkouts of git repositories


def _values(outside: HostEnv) -> dict[str, str]:
    folder = outside.path("BUNDLE_USER_HOME") or f"{outside.home}/.bundle"
    text = "".join(outside.read([outside.path("BUNDLE_USER_CONFIG") or f"{folder}/config"]).values())
    return _parse(text) | {name: value for name, value in outside.env.items() if name.startswith("BUNDLE_")}


def _parse(text: str) -> dict[str, str]:
    return {key: value for key, _, value in _LINE.findall(text)}


def _source(key: str) -> str | None:
    """Return the URL whose credentials a key holds, if it is of that kind."""
    if "__" not in key or _NOT_A_HOST.match(key):
        return None
    place = key.removeprefix("BUNDLE_").replace("___", "-").replace("__", ".").lower()
    return place if "://" in place else f"https://{place}"


def read(settings: IndexSettings) -> None:
    outside, inside = settings.outside, {}
    values = _values(outside)
    settings.ca_files += filter(None, [values.get("BUNDLE_SSL_CA_CERT")])
    for key, value in values.items():
        if key.startswith("BUNDLE_MIRROR__") and "://" in value:
            inside[key] = settings.add(value) or settings.unreachable
    mirrored = bool(inside)
    known = {index.target.host: index for index in settings.indexes}
    for key, value in values.items():
        if (url := _source(key)) and value not in ("true", "false") and "@" not in url:
            index = known.get(locate("ruby", url).target.host) or locate("ruby", url)
            user, _, password = map(unquote, value.partition(":"))
            if login := settings.login(index, user, password):
                inside[key] = ":".join(login).rstrip(":")
                settings.indexes.append(index)
    if inside:
        settings.files[".bundle/config"] = "---\n" + "".join(f'{key}: "{value}"\n' for key, value in inside.items())
    for path, text in outside.read([f"{outside.config_home}/gem/gemrc", f"{outside.home}/.gemrc"]).items():
        if sources := parse_yaml(path, text).get(":sources"):
            urls = (settings.add(url) or settings.unreachable for url in sources)
            settings.files[".gemrc"] = ":sources:\n" + "".join(f"- {json.dumps(url)}\n" for url in urls)
    settings.uses_default = not mirrored


def default(outside: HostEnv) -> str | None:
    """Ask RubyGems for its default source, whose index Bundler reads from a host below it."""
    if not (program := outside.which("ruby")):
        return None

    def ask() -> Answer:
        urls = outside.run([program, "-e", "puts Gem.default_sources"], {}).split()
        return {"url": " ".join(f"{url} https://index.{urlsplit(url).hostname}" for url in urls)}

    return cached(outside, "ruby-default", [program], {}, ask)["url"]


def _git_checkouts(outside: HostEnv, gems: str) -> list[str]:
    layouts = ["", *(f"{engine}/{name}/" for engine in _ENGINES for name in listing(f"{gems}/{engine}").folders)]
    return [layout + path for layout in layouts for path in _IN_LAYOUT]


_GEMS = Cache(
    (),
    keep=("*ruby", "bin", "build_info", "cache", "extensions", "gems", "plugins", "specifications"),
    hide=("credentials",),
    find_private=_git_checkouts,
)


def _local_values(setup: TaskSetup, folder: str) -> Mapping[str, str]:
    """Return the project's own settings, if they are the user's. Committed ones are in the worktree."""
    path = f"{folder}/.bundle/config"
    values = _parse(text_of(path))
    if setup.project.is_ignored(path) and (others := [key for key in values if _source(key) or "MIRROR" in key]):
        why = "nothing in the repository may name an index"
        setup.leave_out(f"{len(others)} settings of {setup.project.relative(path)}", why, "bundle config set --global")
    return values if setup.project.is_ignored(path) else {}


def _add_gems(setup: TaskSetup, path: str, lock: str, *, needed: bool) -> None:
    if setup.project.relative(path):
        setup.carry(path)
        return
    setup.add_cache_at(_GEMS, path, path, needed=needed)
    revisions = tuple(f"-{one}" for one in re.findall(r"^  revision: (\w{12})", text_of(lock), re.MULTILINE))
    for checkouts in (f"{path}/{one}/gems" for one in _git_checkouts(setup.outside, path) if revisions):
        for name in listing(checkouts).folders:
            if name.endswith(revisions):
                setup.refer(lock, f"{checkouts}/{name}")


def _carry_installed(setup: TaskSetup, path: str) -> None:
    """Carry only what Bundler has installed below a path, which the repository may have chosen for its secrets."""
    for engine in (f"{path}/{name}" for name in _ENGINES):
        for layout in (f"{engine}/{name}" for name in listing(engine).folders):
            if not {"specifications", "bundler"}.isdisjoint(listing(layout).folders):
                setup.carry(layout)


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    outside = setup.outside
    lock = f"{folders[0]}/{'gems.locked' if 'gems.rb' in listing(folders[0]).names else 'Gemfile.lock'}"
    values = _values(outside) | dict(_local_values(setup, folders[0]))
    setup.variables |= {key: value for key, value in values.items() if _HARMLESS.fullmatch(key)}
    manifests.find_references(setup, folders, ("Gemfile", "gems.rb"), ".gemspec")
    if chosen := values.get("BUNDLE_PATH"):
        setup.variables["BUNDLE_PATH"] = chosen = outside.expand(chosen)
        for folder in folders[:1] if os.path.isabs(chosen) else folders:
            _add_gems(setup, os.path.normpath(os.path.join(folder, chosen)), lock, needed=True)
    for folder in folders:  # a committed config may name it
        if committed := _parse(text_of(f"{folder}/.bundle/config")).get("BUNDLE_PATH"):
            _carry_installed(setup, os.path.join(folder, committed))
    home = outside.env.get("GEM_HOME", "")
    users = [f"{outside.home}/.gem", setup.place("$XDG_DATA_HOME/gem")]
    for path in dict.fromkeys(filter(os.path.isabs, (*users, home, *outside.env.get("GEM_PATH", "").split(":")))):
        _add_gems(setup, os.path.normpath(path), lock, needed=path == home)
    # Ruby's own directory is read-only inside. Bundler looks for git checkouts only in GEM_HOME, so those keep it.
    if not home and not chosen and not re.search(r"^GIT\r?$", text_of(lock), re.MULTILINE):
        setup.variables["GEM_HOME"] = "/tmp/gems"


TOOLCHAIN = Toolchain(
    "bundler",
    "ruby",
    programs=("bundle", "ruby"),
    markers=("Gemfile", "gems.rb"),
    read=read,
    default=default,
    variables=("GEM_HOME", "GEM_PATH"),
    carried=("Gemfile.lock", "gems.locked", ".ruby-version", "vendor/bundle", "vendor/cache"),
    set_up=set_up,
)
