"""Search on SQLite: FTS5 and sqlite-vec."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from map_server.storage.sqlite import SqliteSql


class SqliteSearch:
    """One for each connection."""

    def __init__(self, sql: SqliteSql) -> None:
        self._sql = sql
