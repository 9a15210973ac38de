//! Every operation of the APIs, and the minimum role that may call it.

use assent_protocol::suggest_name;
use serde::{Deserialize, Deserializer, de::Error};

use crate::Role;

/// How the server may treat an operation's reply.
#[derive(PartialEq)]
enum Kind {
    /// Has no effect, so its reply may be replaced with an overload error.
    Read,
    /// The reply continues for as long as the caller stays connected.
    Stream,
    /// Has one reply, which is always sent.
    Other,
}

/// Defines [`Operation`] from groups of a minimum role, and the variants with their [`Kind`].
macro_rules! operations {
    ($($role:expr => { $($(#[$doc:meta])* $operation:ident: $kind:ident,)+ })+) => {
        /// An API operation. A variant has the name of its gRPC method, if there is one. The names
        /// are also config keys, metric labels and OpenAPI operation ids, so they must not change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Operation { $($($(#[$doc])* $operation,)+)+ }

        impl Operation {
            const ALL: &[Self] = &[$($(Self::$operation,)+)+];

            /// Returns the operation called `name`, or `None` if there is none.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($(stringify!($operation) => Some(Self::$operation),)+)+
                    _ => None,
                }
            }

            /// The variant's name, such as `CreateTransaction`.
            pub fn name(self) -> &'static str {
                match self { $($(Self::$operation => stringify!($operation),)+)+ }
            }

            /// The minimum role, or `None` if the operation needs no token.
            pub fn role(self) -> Option<Role> {
                match self { $($(Self::$operation)|+ => $role,)+ }
            }

            fn kind(self) -> Kind {
                match self { $($(Self::$operation => Kind::$kind,)+)+ }
            }
        }
    };
}

operations! {
    None => {
        Live: Other,
        Startup: Other,
        Ready: Other,
        /// `Check` of the gRPC health service.
        Check: Other,
    }
    Some(Role::Service) => {
        CreateTransaction: Other,
        GetTransactionStatus: Read,
        GetTransactionParticipants: Read,
        CommitTransaction: Other,
        RollbackTransaction: Other,
        ListTransactions: Read,
        WatchTransactions: Stream,
        KickJobs: Other,
        GetOpenApi: Read,
        ServerReflectionInfo: Other,
        /// `Watch` of the gRPC health service.
        Watch: Stream,
        /// A request that matches no route.
        Unknown: Other,
    }
    Some(Role::Monitor) => {
        GetHealth: Read,
        GetMetrics: Read,
        ListNodes: Read,
        ListAdapters: Read,
    }
    Some(Role::Viewer) => {
        ListDeadLetters: Read,
        ListAudit: Read,
        ListKeys: Read,
    }
    Some(Role::Operator) => {
        Reload: Other,
        Repair: Other,
        PauseParticipant: Other,
        ResumeParticipant: Other,
        ReplayEvents: Other,
        DiscardEvents: Other,
        HoldStore: Other,
        ConfirmStoreMove: Other,
        ReconcileStore: Other,
        EndRecovery: Other,
    }
    Some(Role::Admin) => {
        RotateKey: Other,
    }
}

impl Operation {
    /// Whether the operation only reads, as the `Get` and `List` methods do.
    pub fn is_read_only(self) -> bool {
        self.kind() == Kind::Read
    }

    /// Whether the operation's reply continues for as long as the caller stays connected.
    pub fn is_stream(self) -> bool {
        self.kind() == Kind::Stream
    }
}

/// Parses a key of a rate limit table. An operation that needs no token has no caller to limit.
impl<'de> Deserialize<'de> for Operation {
    /// Parses the name of a method that requires a token. The error suggests a valid name.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        let needs_token = |operation: &Self| operation.role().is_some();
        Self::from_name(&name).filter(needs_token).ok_or_else(|| {
            let known_names = Self::ALL.iter().copied().filter(needs_token).map(Self::name);
            let hint = suggest_name(&name, known_names);
            D::Error::custom(format!("no method is named {name:?}; {hint}"))
        })
    }
}
