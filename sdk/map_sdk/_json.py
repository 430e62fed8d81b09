"""JSON as applications mean it: their own objects go out, and what JavaScript reads comes in."""

from collections.abc import Callable
from functools import cache
from typing import Any

from msgspec import Raw, ValidationError, json


def _as_json(value: object) -> object:
    """What msgspec does not know by itself: Pydantic's models and NumPy's arrays."""
    for convert in ("model_dump", "tolist"):
        if hasattr(value, convert):
            return getattr(value, convert)()
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")


encode = json.Encoder(enc_hook=_as_json).encode


@cache
def reader_for(kind: Any) -> Callable[[Raw | bytes], Any]:
    """As in JavaScript, 1e999 is infinity rather than an error. The hook for that doubles the cost of floats."""
    quick, lenient = json.Decoder(kind).decode, json.Decoder(kind, float_hook=float).decode

    def read(written: Raw | bytes) -> Any:
        try:
            return quick(written)
        except ValidationError:
            return lenient(written)

    return read
