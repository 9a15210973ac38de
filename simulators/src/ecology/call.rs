//! The kinds of call, by which faults are selected.

/// The kinds of call that [`Ecology`](crate::Ecology) handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EcologyCall {
    /// `applytoken`.
    Token,
    /// `submitRequest`, which approves.
    Submit,
    /// `rejectRequest`.
    Reject,
    /// `getRequestStatus`.
    Status,
    /// `getRequestOperatorInfo`.
    Operators,
    /// `getRequestLog`.
    Log,
}
