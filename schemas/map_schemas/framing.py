"""Text frames for sending. Their header depends on their length alone, so those of short ones are made just once."""

import logging
import os
from collections.abc import Iterator

from websockets.frames import apply_mask  # type: ignore[attr-defined]

_CACHED_LENGTHS = 8192
_MASK_BYTES = 4
_WHOLE_TEXT = 0x81

# At debug level websockets would log headers and frames, tokens included.
QUIET = logging.Logger("websockets.quiet", logging.CRITICAL)


class _Headers(dict[int, bytes]):
    def __init__(self, masked: bool) -> None:
        self._mask_bit = 0x80 * masked

    def __missing__(self, length: int) -> bytes:
        """RFC 6455, 5.2. websockets makes a header only with a copy of the whole frame."""
        code, size = (length, 0) if length < 126 else (126, 2) if length < 2**16 else (127, 8)
        header = bytes([_WHOLE_TEXT, self._mask_bit | code]) + (length.to_bytes(size) if size else b"")
        if length < _CACHED_LENGTHS:
            self[length] = header
        return header


SERVER_HEADERS = _Headers(masked=False)
_CLIENT_HEADERS = _Headers(masked=True)


def server_frame(text: bytes) -> bytes:
    """It is not masked, so one frame serves every recipient."""
    return SERVER_HEADERS[len(text)] + text


def client_frame(text: bytes, mask: bytes) -> bytes:
    return b"".join((_CLIENT_HEADERS[len(text)], mask, apply_mask(text, mask)))


def masks() -> Iterator[bytes]:
    """Unpredictable, as RFC 6455 demands, and drawn from the system many at a time."""
    while True:
        drawn = os.urandom(64 * _MASK_BYTES)
        for start in range(0, len(drawn), _MASK_BYTES):
            yield drawn[start : start + _MASK_BYTES]
