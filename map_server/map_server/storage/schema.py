"""The node's own tables. Add a step for each change; never edit a released one."""

from map_server.storage.migrations import Migration

_FIRST = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- One row holds a run of entries, compressed from `size` bytes. `ends_at` counts the bytes ever stored, up to its end.
CREATE TABLE log (
    last INTEGER PRIMARY KEY, first BIGINT NOT NULL, time BIGINT NOT NULL, ends_at BIGINT NOT NULL,
    size BIGINT NOT NULL, entries BLOB NOT NULL
);
CREATE INDEX log_by_time ON log (time);
CREATE TABLE log_index (
    level BIGINT NOT NULL, last BIGINT NOT NULL, types BLOB NOT NULL, priorities BLOB NOT NULL, scopes BLOB NOT NULL,
    sources BLOB NOT NULL, parties BLOB NOT NULL, correlations BLOB NOT NULL, PRIMARY KEY (level, last)
);
CREATE TABLE log_head (
    seq BIGINT NOT NULL, time BIGINT NOT NULL, bytes BIGINT NOT NULL,
    trimmed_seq BIGINT NOT NULL, trimmed_time BIGINT NOT NULL, trimmed_bytes BIGINT NOT NULL
);
INSERT INTO log_head VALUES (0, 0, 0, 0, 0, 0);

CREATE TABLE tokens (digest TEXT PRIMARY KEY, revoked BIGINT NOT NULL, record BLOB NOT NULL);
CREATE TABLE sessions (participant TEXT PRIMARY KEY, record BLOB NOT NULL);

-- A removed agent keeps its row, which says whose the id is and who may see its past events.
CREATE TABLE agents (
    id TEXT PRIMARY KEY, removed BIGINT NOT NULL, owner TEXT, parent TEXT, role TEXT, record BLOB NOT NULL
);
CREATE INDEX agents_by_owner ON agents (owner) WHERE removed = 0;
CREATE INDEX agents_by_parent ON agents (parent) WHERE parent IS NOT NULL;
CREATE INDEX agents_by_role ON agents (role) WHERE role IS NOT NULL;
CREATE TABLE scopes (id TEXT PRIMARY KEY, parent TEXT, record BLOB NOT NULL);
CREATE TABLE members (scope TEXT NOT NULL, agent TEXT NOT NULL, PRIMARY KEY (scope, agent)) WITHOUT ROWID;
CREATE TABLE scope_roles (role TEXT NOT NULL, scope TEXT NOT NULL, PRIMARY KEY (role, scope)) WITHOUT ROWID;

-- `seq` points into the log, which holds the message once for all its recipients.
CREATE TABLE mailbox (
    recipient TEXT NOT NULL, rank BIGINT NOT NULL, seq BIGINT NOT NULL,
    sender TEXT NOT NULL, size BIGINT NOT NULL, share BIGINT NOT NULL, announce BIGINT NOT NULL,
    expires_at BIGINT, pool TEXT, crashes BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (recipient, rank, seq)
) WITHOUT ROWID;
CREATE INDEX mailbox_by_expiry ON mailbox (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX mailbox_jobs_taken ON mailbox (recipient) WHERE pool <> recipient;
CREATE TABLE mailbox_totals (recipient TEXT PRIMARY KEY, count BIGINT NOT NULL, bytes BIGINT NOT NULL) WITHOUT ROWID;
-- Messages that were still owed when the log dropped them.
CREATE TABLE held (seq INTEGER PRIMARY KEY, entry BLOB NOT NULL);

CREATE TABLE sent_keys (
    sender TEXT NOT NULL, key TEXT NOT NULL, expires_at BIGINT NOT NULL, receipt BLOB NOT NULL,
    PRIMARY KEY (sender, key)
) WITHOUT ROWID;
CREATE INDEX sent_keys_by_expiry ON sent_keys (expires_at);

CREATE TABLE dead_letters (
    id INTEGER PRIMARY KEY, message_id TEXT NOT NULL, recipient TEXT NOT NULL, reason TEXT NOT NULL,
    failed_at BIGINT NOT NULL, size BIGINT NOT NULL, detail BLOB NOT NULL
);
CREATE INDEX dead_letters_by_message ON dead_letters (message_id, id);
-- A message is kept once, however many recipients it failed for.
CREATE TABLE dead_messages (id TEXT PRIMARY KEY, size BIGINT NOT NULL, entry BLOB NOT NULL);
"""

MIGRATIONS: list[Migration] = [_FIRST]
