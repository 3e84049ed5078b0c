"""The task client: starts agents in the background, follows them, and checks and merges their work.

`operations.py` has each method once, as a generator of requests that does no I/O. `client.py` carries those out
blocking, and `aio.py` with asyncio.
"""
