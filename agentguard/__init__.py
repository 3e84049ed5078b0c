"""Run coding agents unattended, each in its own worktree and sandbox, without trusting them."""

__version__ = "0.1.0"
