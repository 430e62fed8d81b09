"""Text frames for sending. Their header depends on their length alone, so websockets is asked for each just once."""

import logging
import os
from collections.abc import Iterator

from websockets.frames import Frame, Opcode, apply_mask  # type: ignore[attr-defined]

_CACHED_LENGTHS = 8192
_MASK_BYTES = 4

# At debug level websockets would log headers and frames, tokens included.
QUIET = logging.Logger("websockets.quiet", logging.CRITICAL)


class _Headers(dict[int, bytes]):
    def __init__(self, masked: bool) -> None:
        self._masked = masked

    def __missing__(self, length: int) -> bytes:
        frame = Frame(Opcode.TEXT, bytes(length)).serialize(mask=self._masked)
        header = frame[: len(frame) - length - self._masked * _MASK_BYTES]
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
