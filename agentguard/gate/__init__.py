"""The way into a task's worktree, and the way out.

The *repository* is the user's. Its *mirror* holds packs of what its refs reach, and lends each task a
read-only *history*. What the task exports goes into its *store*, where the *gate* rewrites it if it
must, and only the result is delivered to the repository, as a branch.

Nothing here touches a file that a sandbox wrote, except the pack, which git checks first.
"""
