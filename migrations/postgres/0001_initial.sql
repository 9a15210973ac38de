-- The SQLite schema explains the columns.

CREATE TABLE assent_transactions (
    arrival    BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    version    BIGINT NOT NULL,
    write_id   BIGINT NOT NULL,
    owner      BIGINT,
    due_at     BIGINT,
    parked     BIGINT NOT NULL,
    parts      BIGINT NOT NULL,
    id         TEXT COLLATE "C" PRIMARY KEY,
    caller     TEXT COLLATE "C" NOT NULL,
    state      TEXT COLLATE "C" NOT NULL,
    pins       BYTEA  NOT NULL,
    tail       BYTEA  NOT NULL
) WITH (toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0.05);

CREATE INDEX assent_by_arrival ON assent_transactions (arrival);
CREATE INDEX assent_by_caller ON assent_transactions (caller, arrival);
CREATE INDEX assent_by_state ON assent_transactions (state, arrival) WHERE state <> 'committed';
CREATE INDEX assent_by_parked ON assent_transactions (arrival) WHERE parked = 1;
CREATE INDEX assent_by_owner ON assent_transactions (owner, due_at) WHERE owner IS NOT NULL;

CREATE TABLE assent_parts (
    id     TEXT COLLATE "C" NOT NULL,
    number BIGINT NOT NULL,
    body   BYTEA  NOT NULL,
    PRIMARY KEY (id, number)
);

-- Ciphertext does not compress.
ALTER TABLE assent_parts ALTER COLUMN body SET STORAGE EXTERNAL;

CREATE TABLE assent_locks (
    id     TEXT COLLATE "C" NOT NULL,
    name   TEXT COLLATE "C" NOT NULL,
    ticket BIGINT NOT NULL,
    PRIMARY KEY (id, name)
);

CREATE INDEX assent_queues ON assent_locks (name, ticket);

CREATE TABLE assent_components (
    digest TEXT COLLATE "C" NOT NULL,
    number BIGINT NOT NULL,
    body   BYTEA  NOT NULL,
    PRIMARY KEY (digest, number)
);

CREATE TABLE assent_versions (
    pin         TEXT COLLATE "C" PRIMARY KEY,
    participant TEXT   NOT NULL,
    digest      TEXT COLLATE "C" NOT NULL,
    settings    BYTEA  NOT NULL,
    used_at     BIGINT NOT NULL
);

CREATE TABLE assent_nodes (
    id          BIGINT PRIMARY KEY,
    lease_until BIGINT NOT NULL,
    profile     TEXT   NOT NULL
);

CREATE TABLE assent_installation (
    only_row BIGINT PRIMARY KEY CHECK (only_row = 1),
    id       TEXT   NOT NULL,
    secret   BYTEA  NOT NULL,
    tickets  BIGINT NOT NULL,
    notice   TEXT   NOT NULL,
    old_keys TEXT   NOT NULL,
    audit_head TEXT NOT NULL
);

CREATE TABLE assent_outbox (
    sink     TEXT COLLATE "C" NOT NULL,
    position TEXT COLLATE "C" NOT NULL,
    events   BIGINT NOT NULL,
    why      TEXT   NOT NULL,
    body     BYTEA  NOT NULL,
    PRIMARY KEY (sink, position)
) WITH (toast_tuple_target = 8160);

-- A row lives for milliseconds, so compressing it would not pay.
ALTER TABLE assent_outbox ALTER COLUMN body SET STORAGE EXTERNAL;

CREATE TABLE assent_pauses (
    participant TEXT COLLATE "C" PRIMARY KEY
);

CREATE TABLE assent_audit (
    number BIGINT PRIMARY KEY,
    body   BYTEA  NOT NULL
);
