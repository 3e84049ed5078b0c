"""A copy of the package with lines replaced, to show what a guard prevents or to play a part that is subverted."""

import shutil
import sys

from support.isolation import CHECKOUT
from support.user import write


def use_patched(user, changes):
    """Make `user` run a copy in which each (file, old, new) of `changes` is applied. Return the copy's directory."""
    copy = user.place / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    for folder in ("agentguard", "profiles"):
        shutil.copytree(CHECKOUT / folder, copy / folder)
    for name, old, new in changes:
        text = (copy / name).read_text()
        assert old in text, (name, old)
        write(copy / name, text.replace(old, new))
    start = f"import sys; sys.path[:0] = ['{copy}']\nfrom agentguard.cli.main import script\nsys.exit(script())\n"
    user.program = str(write(user.place / "bin/agentguard", f"#!{sys.executable} -P\n{start}", 0o755))
    return copy
