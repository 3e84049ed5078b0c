"""`agentguard tui`: watches and controls tasks, and answers their questions.

`client` carries requests and events, `state.TaskStates` holds what the events have reported, and widgets draw that. A
*pane* is one tab of a task's details. A `Renderer` makes the lines to show, for a width. Any text from the daemon
may quote an agent. It reaches a widget only through `formatting.plain`, and never as markup.
"""
