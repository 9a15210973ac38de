CREATE TABLE IF NOT EXISTS assent_markers (
    installation   TEXT NOT NULL,
    transaction_id TEXT NOT NULL,
    step           TEXT NOT NULL,
    work           TEXT NOT NULL,
    output         TEXT,
    created_at     TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    PRIMARY KEY (installation, transaction_id, step, work)
);
CREATE INDEX IF NOT EXISTS assent_markers_by_age ON assent_markers (created_at)
