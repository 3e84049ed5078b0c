"""`agentguard tui`: watching and steering tasks, and answering their questions.

`daemon` carries requests and events, the `board` is what they have told so far, and widgets draw the board.
Any text from the daemon may quote an agent. It reaches a widget only through `words.plain`, and never as markup.
"""
