"""A temporary repository that has the user's objects as an alternate.

Results are computed here, so that nothing reaches the user's repository or checkout until it is known to be wanted.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from agentguard.git.command import Git, GitCommandError, make_bare
from agentguard.git.repository import read_optional

JOURNAL = "update.json"  # in a scratch repository from which a checkout is being updated
OWN_IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "agentguard"), ("EMAIL", "agentguard@localhost"))
}


def temporary_commit(git: Git, treeish: str, *parents: str) -> str:
    """Make a commit that only serves as an argument to another git command."""
    options = [word for parent in parents for word in ("-p", parent)]
    own = replace(git, env={**git.env, **OWN_IDENTITY})
    return own.run("commit-tree", *options, "-m", treeish, f"{treeish}^{{tree}}")


class TempRepo:
    """A bare repository that reads the objects of the user's repository and of `stores`, and writes only its own."""

    def __init__(self, user: Git, directory: str, stores: tuple[str, ...]) -> None:
        places = user.run("rev-parse", "--path-format=absolute", "--git-common-dir", "--git-path", "index")
        common_dir, self.user_index = places.split("\n")
        alternates = "".join(os.path.join(store, "objects\n") for store in (common_dir, *stores))
        shallow = "".join(read_optional(os.path.join(store, "shallow")) for store in (common_dir, *stores))
        make_bare(directory, {"objects/info/alternates": alternates, "shallow": shallow})
        self.git = user.own(directory)
        self.checkout = user
        self._index = os.path.join(directory, "checkout-index")
        redirected = {"GIT_OBJECT_DIRECTORY": os.path.join(directory, "objects"), "GIT_INDEX_FILE": self._index}
        # The user's git, in their checkout, but with objects and an index that are kept here.
        self.user = replace(user, env={**user.env, **redirected})

    def identity(self) -> str:
        """Return the user's name and address and the time, or agentguard's if git has no identity for them."""
        known = self.user.attempt("var", "GIT_COMMITTER_IDENT")
        own = replace(self.git, env={**self.git.env, **OWN_IDENTITY})
        return own.run("var", "GIT_COMMITTER_IDENT") if known.returncode else os.fsdecode(known.stdout).strip()

    def commit(self, tree: str, parents: list[str | None], message: str, *, sign: bool = False) -> str:
        """Create a commit as the user, or as agentguard if git has no identity for them."""
        user = self.user
        if user.attempt("var", "GIT_COMMITTER_IDENT").returncode:
            user = replace(user, env={**user.env, **OWN_IDENTITY})
        options = [word for parent in dict.fromkeys(parents) if parent for word in ("-p", parent)]
        return user.run("commit-tree", *options, "-S" if sign else "--no-gpg-sign", tree, stdin=os.fsencode(message))

    def temporary_commit(self, treeish: str, *parents: str) -> str:
        return temporary_commit(self.git, treeish, *parents)

    def tree(self, treeish: str) -> str:
        return self.git.run("rev-parse", "--verify", f"{treeish}^{{tree}}")

    def snapshot(self) -> str:
        """Write the checkout's current files as a tree, with untracked files and without ignored ones.

        Return its id.
        """
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._index}.lock")  # of a git that was killed
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(self.user_index, self._index)
        # Status 1: it has passed over something, such as a nested repository without a commit.
        if (done := self.user.attempt("add", "--all", "--ignore-errors")).returncode not in (0, 1):
            raise GitCommandError("add", os.fsdecode(done.stderr).strip())
        return self.user.run("write-tree")


@contextlib.contextmanager
def temp_repo(user: Git, parent: str, *stores: str) -> Iterator[TempRepo]:
    """Yield a TempRepo in a new directory under `parent`, and delete it afterwards."""
    with tempfile.TemporaryDirectory(prefix="scratch.", dir=parent) as directory:
        yield TempRepo(user, directory, stores)
