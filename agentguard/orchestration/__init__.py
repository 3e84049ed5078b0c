"""Races and plans: plain code on the SDK's task client. The daemon knows only that their tasks share a group.

A *race* gives one prompt to several *attempts*. A *plan* has *steps*, whose work is merged into its *result*, a task of
the plan's name. Whatever an agent writes here is text: it may hold work back, and never reaches a policy.
"""
