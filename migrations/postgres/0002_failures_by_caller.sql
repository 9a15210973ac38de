-- For a caller's list of its own failures. Nearly no transaction enters it.
-- An operator may have built it beforehand, without holding up writes.
CREATE INDEX IF NOT EXISTS assent_failed_by_caller ON assent_transactions (caller, state, arrival)
    WHERE state = 'rolled_back' OR state = 'timeout';

-- A row's next version then fits in its page, where most updates need no new index entries.
ALTER TABLE assent_transactions SET (fillfactor = 50);
