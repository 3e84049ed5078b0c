"""A sequence of lines, each of which is made only when it is read."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import overload

from rich.text import Text


class LazyLines(Sequence[Text]):
    """A subclass gives `__len__` and `_line`."""

    @abstractmethod
    def _line(self, index: int) -> Text:
        """Make the line at an index, which is in range and not negative."""

    @overload
    def __getitem__(self, index: int) -> Text: ...
    @overload
    def __getitem__(self, index: slice) -> list[Text]: ...
    def __getitem__(self, index: int | slice) -> Text | list[Text]:
        chosen = range(len(self))[index]
        return list(map(self._line, chosen)) if isinstance(chosen, range) else self._line(chosen)
