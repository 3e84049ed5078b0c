"""The way into a task: the user's repository, its mirror, and the history and git config that a task gets."""
