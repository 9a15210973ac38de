-- The SQLite schema explains the columns.

CREATE TABLE assent_continuity (
    only_row       BIGINT PRIMARY KEY CHECK (only_row = 1),
    server         TEXT   NOT NULL,
    epoch          BIGINT NOT NULL,
    status         TEXT   NOT NULL,
    cause          TEXT   NOT NULL,
    lost_since     BIGINT NOT NULL,
    deleted_before BIGINT NOT NULL
);

INSERT INTO assent_continuity VALUES (1, '', 0, 'serving', '', 0, 0);
