"""Working out which rules hold for an agent, and which ids the operator's settings show."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct, structs

from map_schemas.permissions import Include
from map_server.settings import Listing

S = TypeVar("S", bound=Struct)


def overlay(*layers: S | None) -> S | None:
    """Each layer's set rules replace those of the layers before it, group by group."""
    merged: S | None = None
    for layer in layers:
        if merged is None or layer is None:
            merged = merged or layer
            continue
        for name, rule in structs.asdict(layer).items():
            is_group = isinstance(rule, Struct) and not isinstance(rule, Include)
            if rule is not None:
                merged = structs.replace(merged, **{name: overlay(getattr(merged, name), rule) if is_group else rule})
    return merged


def any_glob(patterns: Iterable[str]) -> Callable[[str], object]:
    """A test that a name matches one of the patterns."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match


def hides(listing: Listing) -> Callable[[str], bool]:
    hidden, public = any_glob(listing.hidden), any_glob(listing.public)
    return lambda name: bool(hidden(name)) or not (listing.public_by_default or public(name))
