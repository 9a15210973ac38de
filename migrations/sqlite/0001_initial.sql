-- The other databases' schemas have the same columns, which are explained here.
-- Times are milliseconds since 1970, by the database's clock. Text compares as bytes.

CREATE TABLE assent_transactions (
    -- When it was created, in microseconds. Archiving negates this, which takes the
    -- tombstone out of every range that lists and retention read.
    arrival    INTEGER PRIMARY KEY,
    id         TEXT    NOT NULL UNIQUE,
    caller     TEXT    NOT NULL,
    state      TEXT    NOT NULL,
    parked     INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    -- Every write names the version that it follows.
    version    INTEGER NOT NULL,
    -- Tells a writer whose acknowledgement was lost whether it won.
    write_id   INTEGER NOT NULL,
    -- The node that has calls in flight for it; 0 if none has, -1 if it is set aside,
    -- less if it waits for a paused participant, and NULL once it is final.
    owner      INTEGER,
    -- When it must be looked at again.
    due_at     INTEGER,
    -- The participant versions that it needs, 16 bytes each.
    pins       BLOB    NOT NULL,
    -- The journal is this many rows of `assent_parts`, then `tail`.
    parts      INTEGER NOT NULL,
    -- In a tombstone, the name of its archive.
    tail       BLOB    NOT NULL
) STRICT;

CREATE INDEX assent_by_caller ON assent_transactions (caller, arrival);
-- Nearly all transactions end committed, so leaving those out keeps these small.
CREATE INDEX assent_by_state ON assent_transactions (state, arrival) WHERE state <> 'committed';
CREATE INDEX assent_by_parked ON assent_transactions (parked, arrival) WHERE parked = 1;
CREATE INDEX assent_by_owner ON assent_transactions (owner, due_at) WHERE owner IS NOT NULL;

-- Written once, so that a large input is not rewritten with each change of state.
CREATE TABLE assent_parts (
    id     TEXT    NOT NULL,
    number INTEGER NOT NULL,
    body   BLOB    NOT NULL,
    PRIMARY KEY (id, number)
) STRICT;

-- One queue for each business key. `name` is a keyed hash of it.
CREATE TABLE assent_locks (
    id     TEXT    NOT NULL,
    name   TEXT    NOT NULL,
    ticket INTEGER NOT NULL,
    PRIMARY KEY (id, name)
) STRICT, WITHOUT ROWID;

CREATE INDEX assent_queues ON assent_locks (name, ticket);

CREATE TABLE assent_components (
    digest TEXT    NOT NULL,
    number INTEGER NOT NULL,
    body   BLOB    NOT NULL,
    PRIMARY KEY (digest, number)
) STRICT;

CREATE TABLE assent_versions (
    pin         TEXT PRIMARY KEY,
    participant TEXT    NOT NULL,
    digest      TEXT    NOT NULL,
    settings    BLOB    NOT NULL,
    -- When some node last could have pinned a new transaction to it.
    used_at     INTEGER NOT NULL
) STRICT;

-- A node whose row is gone is dead for good, and comes back under another id.
CREATE TABLE assent_nodes (
    id          INTEGER PRIMARY KEY,
    lease_until INTEGER NOT NULL,
    profile     TEXT    NOT NULL
) STRICT;

CREATE TABLE assent_installation (
    only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
    -- Tells our branches and markers from another installation's in a shared database.
    id       TEXT    NOT NULL,
    -- Random bytes that never change, sealed under the data key.
    secret   BLOB    NOT NULL,
    -- Counted up by whatever must take turns, which holds this row until it commits.
    tickets  INTEGER NOT NULL,
    -- Why this store must not be served, or empty.
    notice   TEXT    NOT NULL,
    -- The ids of earlier data keys that some record may still be sealed under.
    old_keys TEXT    NOT NULL,
    -- The number and hash of the audit log's last record, authenticated.
    audit_head TEXT  NOT NULL
) STRICT;

-- Events that a sink has yet to acknowledge, one JSON object a line. A dead letter is
-- a row of one event, for the sink `dead:NAME`.
CREATE TABLE assent_outbox (
    sink     TEXT    NOT NULL,
    -- When it was written, and then random digits.
    position TEXT    NOT NULL,
    events   INTEGER NOT NULL,
    -- Why a dead letter was rejected.
    why      TEXT    NOT NULL,
    body     BLOB    NOT NULL,
    PRIMARY KEY (sink, position)
) STRICT;

CREATE TABLE assent_pauses (
    participant TEXT PRIMARY KEY
) STRICT;

CREATE TABLE assent_audit (
    number INTEGER PRIMARY KEY,
    -- Its signature and then its text, sealed.
    body   BLOB    NOT NULL
) STRICT;
