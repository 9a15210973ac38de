-- Whether the store is known to hold every write that it has acknowledged.
CREATE TABLE assent_continuity (
    only_row       INTEGER PRIMARY KEY CHECK (only_row = 1),
    -- The identity of the server or file on which that was last confirmed. It is empty until the
    -- first start, and `backup` in a backup.
    server         TEXT    NOT NULL,
    -- When lost writes were last detected, or 0. A transaction of an earlier epoch is reconciled.
    epoch          INTEGER NOT NULL,
    -- `serving`, `held` or `recovering`.
    status         TEXT    NOT NULL,
    -- Why it was held.
    cause          TEXT    NOT NULL,
    -- No lost transaction began before this time.
    lost_since     INTEGER NOT NULL,
    -- Retention may have deleted the rows of transactions that began before this time.
    deleted_before INTEGER NOT NULL
) STRICT;

INSERT INTO assent_continuity VALUES (1, '', 0, 'serving', '', 0, 0);
