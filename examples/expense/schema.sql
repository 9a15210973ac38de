DROP TABLE IF EXISTS example_job;
DROP TABLE IF EXISTS example_audit;
DROP TABLE IF EXISTS example_claim;

CREATE TABLE example_claim (
    id         BIGINT PRIMARY KEY,
    employee   VARCHAR(10) NOT NULL,
    amount     DECIMAL(12, 2) NOT NULL,
    request_id BIGINT NOT NULL,
    status     VARCHAR(16) NOT NULL DEFAULT 'in review',
    approvals  INT NOT NULL DEFAULT 0,
    reviewer   VARCHAR(32),
    voucher    VARCHAR(10)
);

CREATE TABLE example_audit (
    transaction_id VARCHAR(128) PRIMARY KEY,
    claim          BIGINT NOT NULL,
    reviewer       VARCHAR(32) NOT NULL,
    result         VARCHAR(16) NOT NULL
);
