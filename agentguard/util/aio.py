"""An asyncio helper that cancels work when something else finishes first."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


async def run_until(work: Coroutine[Any, Any, _T], interruption: Coroutine[Any, Any, object], error: Exception) -> _T:
    """Do `work`, or raise `error` if `interruption` ends first. Both have ended when this returns."""
    working, waiting = asyncio.create_task(work), asyncio.create_task(interruption)
    try:
        await asyncio.wait((working, waiting), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise error
        return working.result()
    finally:
        working.cancel()
        waiting.cancel()
        await asyncio.gather(working, waiting, return_exceptions=True)
