-- The SQLite schema explains the columns. MySQL cannot undo half of a migration, so each
-- statement must be safe to run again. No key ends in a space, which `_bin` would ignore.

CREATE TABLE IF NOT EXISTS assent_transactions (
    id         VARCHAR(128) PRIMARY KEY,
    arrival    BIGINT       NOT NULL,
    caller     VARCHAR(128) NOT NULL,
    state      VARCHAR(16)  NOT NULL,
    parked     BIGINT       NOT NULL,
    created_at BIGINT       NOT NULL,
    updated_at BIGINT       NOT NULL,
    version    BIGINT       NOT NULL,
    write_id   BIGINT       NOT NULL,
    owner      BIGINT,
    due_at     BIGINT,
    pins       VARBINARY(4096) NOT NULL,
    parts      BIGINT       NOT NULL,
    tail       VARBINARY(4096) NOT NULL,
    INDEX assent_by_arrival (arrival),
    INDEX assent_by_caller (caller, arrival),
    INDEX assent_by_state (state, arrival),
    INDEX assent_by_parked (parked, arrival),
    INDEX assent_by_owner (owner, due_at)
) ENGINE = InnoDB DEFAULT CHARSET = ascii COLLATE = ascii_bin;

CREATE TABLE IF NOT EXISTS assent_parts (
    id     VARCHAR(128) NOT NULL,
    number BIGINT       NOT NULL,
    body   MEDIUMBLOB   NOT NULL,
    PRIMARY KEY (id, number)
) ENGINE = InnoDB DEFAULT CHARSET = ascii COLLATE = ascii_bin;

CREATE TABLE IF NOT EXISTS assent_locks (
    id     VARCHAR(128) NOT NULL,
    name   VARCHAR(32)  NOT NULL,
    ticket BIGINT       NOT NULL,
    PRIMARY KEY (id, name),
    INDEX assent_queues (name, ticket)
) ENGINE = InnoDB DEFAULT CHARSET = ascii COLLATE = ascii_bin;

CREATE TABLE IF NOT EXISTS assent_components (
    digest VARCHAR(128) NOT NULL,
    number BIGINT       NOT NULL,
    body   MEDIUMBLOB   NOT NULL,
    PRIMARY KEY (digest, number)
) ENGINE = InnoDB DEFAULT CHARSET = ascii COLLATE = ascii_bin;

CREATE TABLE IF NOT EXISTS assent_versions (
    pin         VARCHAR(32)  PRIMARY KEY,
    participant VARCHAR(128) NOT NULL,
    digest      VARCHAR(128) NOT NULL,
    settings    MEDIUMBLOB   NOT NULL,
    used_at     BIGINT       NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = ascii COLLATE = ascii_bin;

CREATE TABLE IF NOT EXISTS assent_nodes (
    id          BIGINT PRIMARY KEY,
    lease_until BIGINT NOT NULL,
    profile     TEXT   NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4;

CREATE TABLE IF NOT EXISTS assent_installation (
    only_row BIGINT PRIMARY KEY CHECK (only_row = 1),
    id       VARCHAR(16)    NOT NULL,
    secret   VARBINARY(255) NOT NULL,
    tickets  BIGINT         NOT NULL,
    notice   TEXT           NOT NULL,
    old_keys TEXT           NOT NULL,
    audit_head TEXT         NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4;

CREATE TABLE IF NOT EXISTS assent_outbox (
    sink     VARCHAR(128) NOT NULL,
    position VARCHAR(32)  NOT NULL,
    events   BIGINT       NOT NULL,
    why      TEXT CHARACTER SET utf8mb4 NOT NULL,
    body     MEDIUMBLOB   NOT NULL,
    PRIMARY KEY (sink, position)
) ENGINE = InnoDB DEFAULT CHARSET = ascii COLLATE = ascii_bin;

CREATE TABLE IF NOT EXISTS assent_pauses (
    participant VARCHAR(128) PRIMARY KEY
) ENGINE = InnoDB DEFAULT CHARSET = ascii COLLATE = ascii_bin;

CREATE TABLE IF NOT EXISTS assent_audit (
    number BIGINT PRIMARY KEY,
    body   LONGBLOB NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = ascii COLLATE = ascii_bin;
