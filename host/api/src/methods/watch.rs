//! Live event streams, which end when their token becomes invalid.

use std::{sync::Arc, time::Duration};

use assent_common::{budgets::BUDGETS, fair_pool::FairPool};
use assent_engine::{Caller, Engine, Error};
use assent_protocol::{TransactionId, ValidationError};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use http::HeaderMap;
use schemars::JsonSchema;

use crate::{
    error::{ApiError, Code, Result},
    pipeline::Authenticator,
};

const TOKEN_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// A stream of events as JSON text. An error is its last item.
pub(crate) struct WatchStream(pub BoxStream<'static, Result<String>>);

/// Selects the events to watch.
#[derive(Default, serde::Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct WatchQuery {
    /// The transaction to watch. If omitted, every new event that the caller may see is sent.
    pub transaction_id: String,
    /// Skips that transaction's events up to this sequence number.
    pub after: u32,
}

/// The methods that stream events to callers.
pub(crate) struct WatchMethods {
    engine: Arc<Engine>,
    authenticator: Arc<Authenticator>,
    /// Each caller's share of the open streams.
    stream_slots: FairPool,
}

impl WatchMethods {
    /// Streams the events of `engine`. `authenticator` checks each open stream's token again.
    pub fn new(engine: Arc<Engine>, authenticator: Arc<Authenticator>) -> Self {
        Self { engine, authenticator, stream_slots: FairPool::new(BUDGETS.watches) }
    }

    /// Streams the events that `query` selects. The stream ends with an error when the token in
    /// `headers` becomes invalid, the role of `caller` changes, or the node stops.
    pub async fn watch_events(
        &self,
        caller: Arc<Caller>,
        headers: HeaderMap,
        query: WatchQuery,
    ) -> Result<WatchStream> {
        let create_share_error =
            || ApiError::new(Code::HostFull, "you have used your share of watches; end one");
        let reservation =
            self.stream_slots.try_reserve(caller.holder, 1).ok_or_else(create_share_error)?;
        let events = match (query.transaction_id.as_str(), query.after) {
            ("", 0) => self.engine.event_stream().watch_all_transactions(caller.clone()).await?,
            ("", _) => {
                return Err(ValidationError::new(
                    "after",
                    "the parameter needs a `transaction_id`",
                )
                .into());
            }
            (id, after) => {
                let id = TransactionId::parse(id, "transaction_id")?;
                self.engine.event_stream().watch_transaction(caller.clone(), id, after).await?
            }
        };
        let engine = self.engine.clone();
        let authenticator = self.authenticator.clone();
        let termination = Box::pin(async move {
            let _reservation = reservation;
            while tokio::time::timeout(TOKEN_CHECK_INTERVAL, engine.node().wait_until_stopping())
                .await
                .is_err()
            {
                match authenticator.reauthenticate_caller(&headers).await {
                    Ok(current_caller)
                        if (&current_caller.name, current_caller.role())
                            == (&caller.name, caller.role()) => {}
                    Ok(_) => {
                        return ApiError::new(
                            Code::Forbidden,
                            "your role has changed; watch again",
                        );
                    }
                    Err(error) => return error,
                }
            }
            Error::Stopping.into()
        });
        let stream_until_termination = stream::unfold(Some((events, termination)), async |state| {
            let (mut events, mut termination) = state?;
            let next = tokio::select! {
                biased;
                error = &mut termination => Err(error),
                event = events.next() => event?.map_err(ApiError::from),
            };
            let state = next.is_ok().then_some((events, termination));
            Some((next, state))
        });
        Ok(WatchStream(stream_until_termination.boxed()))
    }
}
