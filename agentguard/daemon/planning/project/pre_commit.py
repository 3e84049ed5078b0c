"""Shows a task the environments that pre-commit has installed for this repository, so that its hooks need no network.

pre-commit keeps all projects' environments in one store, and finds them by the table `repos` of its `db.db`. The task
gets a store of its own, whose table names only those that this repository's config asks for.
"""

import contextlib
import glob
import os
import re
import sqlite3
from urllib.parse import quote

from agentguard import paths
from agentguard.daemon.planning.project.setup import Project, ProjectSetup, read_small
from agentguard.guest.remote_urls import without_secrets
from agentguard.protocol.left_out import LeftOut

_STORE_INSIDE = ".cache/pre-commit"
_CONFIG_OPTION = re.compile(r"""--config=["']?([^\s"')]+)""")
_REPO = re.compile(r"""(?<![\w-])repo["']?:\s*["']?([^\s"',}]+)""")
_TABLE = "CREATE TABLE repos (repo TEXT NOT NULL, ref TEXT NOT NULL, path TEXT NOT NULL, PRIMARY KEY (repo, ref))"
_WHAT = "pre-commit's installed hooks"


def add(project: Project, setup: ProjectSetup, hooks: str, own_hooks: str) -> None:
    """Add the environments of the configs that the text of the `hooks` names. `own_hooks` is the user's part of it."""
    names = set(_CONFIG_OPTION.findall(hooks)) or {".pre-commit-config.yaml"}
    # The repository may have a link there, or a hook that names another project's config.
    files = (os.path.join(project.root, name) for name in sorted(names))
    config = "\n".join(read_small(path) or "" for path in files if _is_this_projects(project, path, own_hooks))
    config = re.sub(r"(?m)(^|\s)#.*", "", config)
    wanted = set(_REPO.findall(config)) - {"meta"}
    cache = paths.xdg(project.env, "XDG_CACHE_HOME", ".cache")
    store = os.path.realpath(project.env.get("PRE_COMMIT_HOME") or os.path.join(cache, "pre-commit"))
    rows = [row for row in _rows(store) if _is_asked_for(row, wanted, config) and os.path.dirname(row[2]) == store]
    if missing := [url for url in sorted(wanted - {"local"}) if not any(_is_of(row[0], url) for row in rows)]:
        what = f"pre-commit's hooks from {', '.join(map(without_secrets, missing))}"
        setup.left_out.append(LeftOut(what, "you have not installed them yet", "pre-commit install-hooks"))
    if rows and not project.shows_host_paths:
        setup.left_out.append(LeftOut(_WHAT, "the profile shows no path of this machine", "git.hooks = false"))
    elif rows and project.policy.image:
        setup.left_out.append(LeftOut(_WHAT, "they run on this machine's interpreters", "have `setup` install them"))
    elif rows:
        setup.home_files[f"{_STORE_INSIDE}/db.db"] = _database(rows)
        for _, _, folder in rows:
            setup.environments.append(folder)
            setup.programs += glob.glob(f"{glob.escape(folder)}/py_env-*/bin/python")


def _is_this_projects(project: Project, path: str, own_hooks: str) -> bool:
    """Tell whether a config is in the checkout, or the user has chosen it by a hook or by a link that git ignores."""
    if project.relative(os.path.realpath(path)):
        return True
    links = filter(None, map(project.relative, paths.link_chain(path)[:-1]))
    is_named = project.relative(os.path.normpath(path)) or any(
        path == os.path.join(project.root, name) for name in _CONFIG_OPTION.findall(own_hooks)
    )
    return bool(is_named) and all(link in project.ignored for link in links)


def _rows(store: str) -> list[tuple[str, str, str]]:
    address = f"file:{quote(os.fsencode(store))}/db.db?mode=ro"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True, timeout=1)) as database:
            found = database.execute("SELECT repo, ref, path FROM repos").fetchall()
    except sqlite3.Error:
        return []
    return [(str(repo), str(ref), str(path)) for repo, ref, path in found if os.path.isdir(str(path))]


def _is_of(repo: str, url: str) -> bool:
    return repo == url or repo.startswith(f"{url}:")


def _is_asked_for(row: tuple[str, str, str], urls: set[str], config: str) -> bool:
    """Match a row, whose `repo` is a URL, and then a colon and the additional dependencies if there are any."""
    repo, ref, _ = row
    for url in (url for url in urls if _is_of(repo, url)):
        dependencies = repo[len(url) + 1 :].split(",")
        if (url == "local" or ref in config) and all(one in config for one in dependencies):
            return True
    return False


def _database(rows: list[tuple[str, str, str]]) -> str:
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute(_TABLE)
        database.executemany("INSERT INTO repos VALUES (?, ?, ?)", rows)
        database.commit()
        return os.fsdecode(database.serialize())
