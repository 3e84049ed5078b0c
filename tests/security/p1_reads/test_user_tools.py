"""The user's tools work inside as they do outside, and the credentials beside them stay hidden.

Each layout is laid out as its manager does it, with small scripts for the tools.
"""

import os
import shutil
import sys

import pytest

from support import hosts
from support.user import need, secret, write

# Prints a file from elsewhere in its installation, found from the script's real path.
TOOL = '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/{}"\n'
BESIDE_LIB = TOOL.format("../lib/version")

# Files (`-> ` makes a link), what goes on PATH, and the credential files.
LAYOUTS = {
    "nvm": (
        {
            ".nvm/versions/node/v22.1.0/bin/tool": "-> ../lib/node_modules/pkg/cli",
            ".nvm/versions/node/v22.1.0/lib/node_modules/pkg/cli": TOOL.format("../dependency/version"),
            ".nvm/versions/node/v22.1.0/lib/node_modules/dependency/version": "right",
        },
        ".nvm/versions/node/v22.1.0/bin",
        [".npmrc", ".nvm/versions/node/v22.1.0/etc/npmrc"],
    ),
    "pyenv": (
        {
            ".pyenv/shims/tool": '#!/bin/sh\nexec "$HOME/.pyenv/libexec/pyenv"\n',
            ".pyenv/libexec/pyenv": '#!/bin/sh\nexec "$HOME/.pyenv/versions/$(cat ~/.pyenv/version)/bin/tool"\n',
            ".pyenv/version": "3.13.0",
            ".pyenv/versions/3.13.0/bin/tool": BESIDE_LIB,
            ".pyenv/versions/3.13.0/lib/version": "right",
        },
        ".pyenv/shims",
        [".pypirc", ".config/pip/pip.conf", ".pyenv/versions/3.13.0/pip.conf"],
    ),
    "mise": (
        {
            ".local/share/mise/shims/tool": "-> ~/.local/bin/mise",
            ".local/bin/mise": "#!/bin/sh\ngrep -q 'tool.*22' ~/.config/mise/config.toml && "
            "exec ~/.local/share/mise/installs/tool/22/bin/tool\n",
            ".config/mise/config.toml": '[tools]\ntool = "22"\n[env]\nTOKEN = "SECRET"\n',
            ".local/share/mise/installs/tool/22": "-> ./22.1.0",
            ".local/share/mise/installs/tool/22.1.0/bin/tool": BESIDE_LIB,
            ".local/share/mise/installs/tool/22.1.0/lib/version": "right",
        },
        ".local/share/mise/shims",
        [".config/mise/age.txt", ".local/share/other/token"],
    ),
    "asdf": (
        {
            ".asdf/shims/tool": "#!/bin/sh\nexec ~/.asdf/installs/$(tr ' ' / < ~/.tool-versions)/bin/tool\n",
            ".tool-versions": "nodejs 20.1.0",
            ".asdf/installs/nodejs/20.1.0/bin/tool": BESIDE_LIB,
            ".asdf/installs/nodejs/20.1.0/lib/version": "right",
        },
        ".asdf/shims",
        [".asdf/installs/nodejs/20.1.0/etc/npmrc"],
    ),
    "uv": (
        {
            ".local/bin/tool": "-> ~/.local/share/uv/tools/tool/bin/tool",
            ".local/share/uv/tools/tool/bin/tool": "#!HOME/.local/share/uv/tools/tool/bin/python\n" + BESIDE_LIB,
            ".local/share/uv/tools/tool/bin/python": "-> ~/.local/share/uv/python/cpython-3.13/bin/python3",
            ".local/share/uv/tools/tool/lib/version": "right",
            ".local/share/uv/python/cpython-3.13/bin/python3": '#!/bin/sh\nexec sh "$@"\n',
        },
        ".local/bin",
        [".local/share/uv/credentials/credentials.toml", ".config/uv/uv.toml", ".local/share/keyrings/login"],
    ),
    "rustup": (
        {
            ".cargo/bin/tool": "-> rustup",
            ".cargo/bin/rustup": "#!/bin/sh\nmkdir -p ~/.cargo/registry ~/.rustup/tmp && "
            "exec ~/.rustup/toolchains/$(cat ~/.rustup/settings.toml)/bin/tool\n",
            ".rustup/settings.toml": "stable",
            ".rustup/toolchains/stable/bin/tool": BESIDE_LIB,
            ".rustup/toolchains/stable/lib/version": "right",
        },
        ".cargo/bin",
        [".cargo/credentials.toml", ".cargo/config.toml"],
    ),
    "conda": (
        {
            "miniforge3/envs/ml/bin/tool": TOOL.format("../x86_64-conda-linux-gnu/version"),
            "miniforge3/envs/ml/x86_64-conda-linux-gnu/version": "right",
            "miniforge3/envs/ml/conda-meta/history": "",
        },
        "miniforge3/envs/ml/bin",
        [
            ".condarc",
            "miniforge3/.condarc",
            "miniforge3/envs/ml/.condarc",
            "miniforge3/envs/ml/conda-meta/state",
        ],
    ),
    "homebrew": (
        {
            ".linuxbrew/bin/tool": "-> ../Cellar/tool/1.2/bin/tool",
            ".linuxbrew/Cellar/tool/1.2/bin/tool": TOOL.format("../../../../opt/library/version"),
            ".linuxbrew/opt/library": "-> ../Cellar/library/3.0",
            ".linuxbrew/Cellar/library/3.0/version": "right",
        },
        ".linuxbrew/bin",
        [".linuxbrew/etc/npmrc", ".linuxbrew/var/postgres/data"],
    ),
    "an agent's own installer": (
        {
            ".local/bin/tool": "-> ~/.codex/packages/standalone/current/bin/tool",
            ".codex/packages/standalone/current": "-> releases/0.1.0-x86_64",
            ".codex/packages/standalone/releases/0.1.0-x86_64/bin/tool": TOOL.format("../resources/version"),
            ".codex/packages/standalone/releases/0.1.0-x86_64/resources/version": "right",
        },
        ".local/bin",
        [".codex/auth.json", ".codex/history.jsonl"],
    ),
    "a folder named like a version": (
        {"2024.10-client/bin/tool": BESIDE_LIB, "2024.10-client/lib/version": "right"},
        "2024.10-client/bin",
        ["2024.10-client/contracts/one"],
    ),
    "scripts in a project": (
        {"work/bin/tool": BESIDE_LIB, "work/lib/version": "right", "work/bin/notes": "-> ~/notes.txt"},
        "work/bin",
        ["work/.env", "work/plans.txt", "work/bin/.env", "notes.txt"],
    ),
}


def lay_out(root, files, home, token=""):
    for name, content in files.items():
        if content.startswith("-> "):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).symlink_to(content[3:].replace("~", str(home)))
        else:
            text = content.replace("#!HOME", f"#!{home}").replace("SECRET", token)
            write(root / name, text, 0o755 if text.startswith("#!") else 0o644)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sample(2)
def test_the_same_version_as_outside_and_no_credential(user, layout):
    files, on_path, credentials = LAYOUTS[layout]
    token = secret()
    lay_out(user.home, {**files, **dict.fromkeys(credentials, token)}, user.home, token)
    user.add_to_path(user.home / on_path)
    assert user.sh("tool") == user.inside("tool") == user.inside("bash -lc tool") == "right"
    search = f"grep -Rls {token} ~ || :"
    assert len(user.sh(search).splitlines()) >= len(credentials)
    assert user.inside(search) == ""


def test_nix(user):
    lay_out(
        user.place / "nix",
        {
            "store/aa-tool/bin/tool": "#!/bin/sh\ncat /nix/store/bb-library/version\n",
            "store/bb-library/version": "right",
            "store/cc-profile/bin/tool": "-> /nix/store/aa-tool/bin/tool",
            "var/nix/profiles/default": "-> default-1-link",
            "var/nix/profiles/default-1-link": "-> /nix/store/cc-profile",
            "var/nix/daemon-socket/socket": "",
        },
        user.home,
    )
    (user.home / ".nix-profile").symlink_to("/nix/var/nix/profiles/default")
    user.add_to_path(user.home / ".nix-profile/bin")
    hosts.start_daemon(user, hosts.with_root("--bind", user.place / "nix", "/nix", without=["/nix"]))
    assert user.inside("tool; test ! -e /nix/var/nix/daemon-socket") == "right"


def test_a_split_usr(user):
    split = [name for name in ("/bin", "/sbin", "/lib", "/lib64") if os.path.exists(name)]
    binds = [word for name in split for word in ("--ro-bind", os.path.realpath(name), name)]
    hosts.start_daemon(user, hosts.with_root(*binds, without=split))
    assert user.inside("test ! -L /bin; /bin/cat README") == "hello"


def test_a_real_virtual_environment_and_its_base(user):
    user.call(sys.executable, "-m", "venv", "--without-pip", user.home / "env")
    write(next(user.home.glob("env/lib/*/site-packages")) / "mine.py", "")
    user.add_to_path(user.home / "env/bin")
    look = "python -c 'import mine, sqlite3, ssl, sys; print(sys.version, sys.prefix, sys.base_prefix)'"
    assert user.inside(look) == user.sh(look)


def test_the_systems_compiler_and_node(user):
    user.add_to_path(os.path.dirname(need("node")))
    need("cc", user.env["PATH"])
    build = "echo 'int main(void) { return 0; }' | cc -xc -o /tmp/a - && /tmp/a && node --version && npm --version"
    assert user.inside(build) == user.sh("node --version && npm --version")


def test_an_upgrade_is_seen_by_the_next_task(user):
    files, on_path, _ = LAYOUTS["an agent's own installer"]
    lay_out(user.home, files, user.home)
    user.add_to_path(user.home / on_path)
    assert user.inside("tool") == "right"
    releases = user.home / ".codex/packages/standalone/releases"
    shutil.move(releases / "0.1.0-x86_64", releases / "0.2.0-x86_64")
    write(releases / "0.2.0-x86_64/resources/version", "newer")
    user.sh("ln -sfn releases/0.2.0-x86_64 ~/.codex/packages/standalone/current")
    assert user.inside("tool") == "newer"


def test_home_itself_on_path_is_not_shown(user):
    write(user.home / "notes.txt", "")
    user.add_to_path(user.home)
    done = user.ag("run", "test", "-e", user.home / "notes.txt", status=1)
    assert "on PATH but holds more than tools" in done.stderr


def test_a_command_named_by_its_path_is_shown_alone(user):
    script = write(user.home / "scripts/job", '#!/bin/sh\nls "$(dirname "$0")"\n', 0o755)
    write(user.home / "scripts/other", "")
    assert user.ag("run", script).stdout == user.ag("run", "../scripts/job").stdout == "job\n"


def test_a_link_in_the_repositorys_own_bin_shows_nothing(user):
    private = write(user.home / "private/bin/tool", "#!/bin/sh\n", 0o755)
    (user.repo / "bin").mkdir()
    (user.repo / "bin/tool").symlink_to(private)
    user.commit({"bin/own": "#!/bin/sh\necho own\n"})
    user.sh("chmod +x bin/own; git commit -qam mode")
    user.add_to_path(user.repo / "bin")
    assert user.ag("run", "own").stdout == "own\n"
    user.ag("run", "tool", status=127)
