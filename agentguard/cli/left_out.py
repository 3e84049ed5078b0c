"""Describes the parts of the user's set-up that a task lacks."""

from __future__ import annotations


def describe(item: dict[str, str]) -> str:
    """Describe a left-out item, for a row that has its own label."""
    return f"{item['what']}: {item['why']}." + (f" Fix: {item['fix']}" if item["fix"] else "")


def line(item: dict[str, str]) -> str:
    return f"Left out {describe(item)}"
