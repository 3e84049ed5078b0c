"""The gate: checks a task's commits and delivers them to the user's repository as a branch.

The *repository* is the user's. Its *mirror* holds packs of what its refs reach, and gives each task a read-only
*history*. What the task exports goes into its *quarantine*, where the *gate* rewrites it if it must. A change that the
gate takes out is *held* until the user *releases* it. Only the *vetted* result is delivered.

Only a jailed *worker*, the package `worker`, parses the quarantine. The other modules run in the daemon, on what a
worker has passed.
"""
