"""What a task has used of models: tokens and their cost."""

from typing import Annotated

import msgspec

MAX_COUNT = 10**15

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]


class Tokens(msgspec.Struct, frozen=True):
    """Counts of tokens. `input` is without the cached ones, and `output` includes reasoning."""

    input: Count = 0
    output: Count = 0
    cache_read: Count = 0
    cache_write: Count = 0
