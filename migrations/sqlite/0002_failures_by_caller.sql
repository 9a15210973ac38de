-- For a caller's list of its own failures. Nearly no transaction enters it.
CREATE INDEX assent_failed_by_caller ON assent_transactions (caller, state, arrival)
    WHERE state = 'rolled_back' OR state = 'timeout';
