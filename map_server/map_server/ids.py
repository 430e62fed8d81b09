"""Time and identifiers."""

import secrets
import time

from map_schemas.addresses import PARTICIPANT_PREFIX, REMOTE_PREFIX

POOL_PREFIX = "pool://"
RESERVED_PREFIXES = (PARTICIPANT_PREFIX, POOL_PREFIX, REMOTE_PREFIX)
RESERVED_IDS = frozenset({"gateway", "system"})


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def new_id(kind: str) -> str:
    """An unguessable id that sorts by creation time, which keeps inserts at the end of an index."""
    return f"{kind}_{now_ms():011x}{secrets.token_hex(8)}"
