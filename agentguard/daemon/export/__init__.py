"""Takes a task's work through the gate to its branch and the user's checkout, and keeps spare worktrees.

An *export* is the pack of commits that a guest sends. A *spare* is a worktree that is checked out ahead of time.
"""
