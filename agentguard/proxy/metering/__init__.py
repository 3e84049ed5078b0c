"""Counts the tokens of a task's requests to models, and holds them at its budget.

`requests.py` reads a request, and `responses.py` the usage in its answer. `meter.py` is the proxy's middleware, and
`websocket.py` its part for the Responses API over WebSocket. They charge a `Ledger`, which the runner keeps.
"""
