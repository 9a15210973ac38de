CREATE TABLE IF NOT EXISTS assent_markers (
    installation   text COLLATE "C" NOT NULL,
    transaction_id text COLLATE "C" NOT NULL,
    step           text COLLATE "C" NOT NULL,
    work           text COLLATE "C" NOT NULL,
    output         text,
    created_at     timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (installation, transaction_id, step, work)
);
CREATE INDEX IF NOT EXISTS assent_markers_by_age ON assent_markers (created_at)
