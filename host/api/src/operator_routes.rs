//! Exposes the operator methods, which use the same messages in JSON and gRPC.

use assent_access::Operation;

use crate::{
    Service,
    grpc::request::{GrpcResult, split_request},
    json::{
        reply::Reply,
        routes::{Empty, RequestContext, Routes},
    },
    operator::{self, operator_service_server::OperatorService},
};

/// Exposes each listed method of a field of [`Service`] through gRPC. A row that continues with `=`
/// also gets a JSON route: its [`Operation`], its route, and whether the request message is the
/// `query` or the `body`.
macro_rules! methods {
    (@context query) => { RequestContext<_, Empty> };
    (@context body) => { RequestContext<Empty, _> };
    ($($field:ident.$method:ident($request:ident) -> $response:ident
        $(= $operation:ident $route:literal $source:ident)?;)+
    ) => {
        #[tonic::async_trait]
        impl OperatorService for Service {
            $(async fn $method(
                &self,
                request: tonic::Request<operator::$request>,
            ) -> GrpcResult<operator::$response> {
                let (caller, _, message) = split_request(request);
                Ok(self.$field.$method(&caller, message).await?.into())
            })+
        }

        /// Adds the operator's JSON routes to `routes`.
        pub(crate) fn add_routes(routes: &mut Routes) {
            $($(routes.add_route(
                Operation::$operation,
                $route,
                |context: methods!(@context $source)| async move {
                    context.api.$field.$method(&context.caller, context.$source).await.map(Reply)
                },
            );)?)+
        }
    };
}

methods! {
    health.get_health(GetHealthRequest) -> Health;
    cluster.list_nodes(ListNodesRequest) -> ListNodesResponse
        = ListNodes "GET /v1/nodes" query;
    cluster.list_adapters(ListAdaptersRequest) -> ListAdaptersResponse
        = ListAdapters "GET /v1/adapters" query;
    cluster.reload(ReloadRequest) -> ReloadResponse
        = Reload "POST /v1/reload" body;
    repairs.repair(RepairRequest) -> RepairResponse
        = Repair "POST /v1/repairs" body;
    cluster.pause_participant(PauseRequest) -> PauseResponse
        = PauseParticipant "POST /v1/participants/pause" body;
    cluster.resume_participant(PauseRequest) -> PauseResponse
        = ResumeParticipant "POST /v1/participants/resume" body;
    dead_letters.list_dead_letters(ListDeadLettersRequest) -> ListDeadLettersResponse
        = ListDeadLetters "GET /v1/events/dead" query;
    dead_letters.replay_events(EventsRequest) -> EventsResponse
        = ReplayEvents "POST /v1/events/replay" body;
    dead_letters.discard_events(EventsRequest) -> EventsResponse
        = DiscardEvents "POST /v1/events/discard" body;
    keys.list_keys(ListKeysRequest) -> Keys
        = ListKeys "GET /v1/keys" query;
    keys.rotate_key(RotateKeyRequest) -> Keys
        = RotateKey "POST /v1/keys/rotate" body;
    recovery.hold_store(StoreRequest) -> StoreResponse
        = HoldStore "POST /v1/store/hold" body;
    recovery.confirm_store_move(StoreRequest) -> StoreResponse
        = ConfirmStoreMove "POST /v1/store/confirm-move" body;
    recovery.reconcile_store(ReconcileRequest) -> ReconcileResponse
        = ReconcileStore "POST /v1/store/reconcile" body;
    recovery.end_recovery(StoreRequest) -> StoreResponse
        = EndRecovery "POST /v1/store/end-recovery" body;
    audit.list_audit(ListAuditRequest) -> ListAuditResponse
        = ListAudit "GET /v1/audit" query;
}
