"""Worktrees on their way in, and work on its way out."""
