//! The kinds of call, by which faults are selected.

/// The kinds of call that [`Sap`](crate::Sap) handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SapCall {
    /// Posts a journal entry.
    Post,
    /// Validates a journal entry without posting it.
    TestRun,
    /// Reverses a journal entry.
    Reverse,
    /// Reads line items.
    Lookup,
    /// Fetches a CSRF token from the sales order service.
    CsrfFetch,
    /// Creates, changes or deletes a sales order.
    OrderWrite,
    /// Reads sales orders.
    OrderQuery,
}
