//! The one rule that separates operators' requests from those of services.
//!
//! The method selects the pools of connections and request memory, so that an operator who creates
//! transactions cannot use up the reserve for repairs. The caller's role selects the pool of read
//! memory, so that an operator can read a transaction while services have filled theirs.

use assent_access::{Operation, Role};
use assent_common::fair_pool::Holder;
use assent_store::ReadScope;

/// The kind of an authorized request, which selects the pools that it is charged to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RequestClass {
    /// A health probe. It needs no token, and reserves no connection or request memory.
    Probe,
    /// A service method that a service calls. It uses the services' pools.
    Service,
    /// A service method that a higher role calls. It uses the services' pools, except that its
    /// store reads use the operators' memory.
    ServiceByOperator,
    /// A method that needs a role above `service`. It uses the operators' pools.
    Operator,
}

impl RequestClass {
    /// Classifies a call of `operation` by a caller with `caller_role`, who is authorized for it.
    pub fn new(operation: Operation, caller_role: Role) -> Self {
        match (operation.role(), caller_role) {
            (None, _) => Self::Probe,
            (Some(Role::Service), Role::Service) => Self::Service,
            (Some(Role::Service), _) => Self::ServiceByOperator,
            (Some(_), _) => Self::Operator,
        }
    }

    /// Returns the holder that is charged for the store reads and the reply of `caller`. Operator
    /// methods have their own, so that they do not queue behind the same caller's service calls.
    pub fn get_read_holder(self, caller: Holder) -> Holder {
        if self == Self::Operator { Holder::new((caller, "operator")) } else { caller }
    }

    /// Creates the scope that charges the request's store reads to `read_holder`.
    pub fn create_read_scope(self, read_holder: Holder) -> ReadScope {
        ReadScope::new(read_holder, matches!(self, Self::ServiceByOperator | Self::Operator))
    }
}
