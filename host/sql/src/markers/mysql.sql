CREATE TABLE IF NOT EXISTS assent_markers (
    installation   VARBINARY(16)  NOT NULL,
    transaction_id VARBINARY(128) NOT NULL,
    step           VARBINARY(64)  NOT NULL,
    work           VARBINARY(8)   NOT NULL,
    output         MEDIUMTEXT CHARACTER SET utf8mb4,
    created_at     DATETIME       NOT NULL DEFAULT CURRENT_TIMESTAMP,
    PRIMARY KEY (installation, transaction_id, step, work),
    INDEX assent_markers_by_age (created_at)
) ENGINE = InnoDB
