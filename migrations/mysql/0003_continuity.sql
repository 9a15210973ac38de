-- The SQLite schema explains the columns.

CREATE TABLE IF NOT EXISTS assent_continuity (
    only_row       BIGINT PRIMARY KEY CHECK (only_row = 1),
    server         TEXT   NOT NULL,
    epoch          BIGINT NOT NULL,
    status         TEXT   NOT NULL,
    cause          TEXT   NOT NULL,
    lost_since     BIGINT NOT NULL,
    deleted_before BIGINT NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4;

INSERT INTO assent_continuity VALUES (1, '', 0, 'serving', '', 0, 0)
    ON DUPLICATE KEY UPDATE only_row = only_row;
