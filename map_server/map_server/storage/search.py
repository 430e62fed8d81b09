"""Text and vector search, as an engine supplies it."""

from typing import Protocol


class Search(Protocol):
    pass
