"""A participant for `builtin:grpc`, built from the published definitions alone.

The first line of its output is the address that it listens on. It applies every call and echoes
`{"phase": ..., "input": ...}`, except for two operations:

- `refuse` is refused.
- `lose` is applied, but the first call under each idempotency key fails with UNAVAILABLE. Its
  output also has `times_applied`, which shows whether the call was repeated.
"""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import participant_pb2 as pb
from participant_pb2_grpc import ParticipantServicer, add_ParticipantServicer_to_server


def build_output(call: pb.Call, times_applied: int) -> pb.Applied:
    """Builds the output that echoes `call`. Only `lose` reports `times_applied`."""
    phase = pb.Phase.Name(call.phase).removeprefix("PHASE_").lower()
    count = f',"times_applied":{times_applied}' if call.operation == "lose" else ""
    # Spliced as text, so that the input's numbers keep their exact digits.
    return pb.Applied(output_json=f'{{"phase":"{phase}","input":{call.input_json}{count}}}')


class Bank(ParticipantServicer):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.times_applied: Counter[str] = Counter()

    def Prepare(self, request: pb.Call, context: grpc.ServicerContext) -> pb.Outcome:
        return self.apply_phase(pb.PHASE_PREPARE, request, context)

    def Commit(self, request: pb.Call, context: grpc.ServicerContext) -> pb.Outcome:
        return self.apply_phase(pb.PHASE_COMMIT, request, context)

    def Compensate(self, request: pb.Call, context: grpc.ServicerContext) -> pb.Outcome:
        return self.apply_phase(pb.PHASE_COMPENSATE, request, context)

    def Resolve(self, request: pb.Call, context: grpc.ServicerContext) -> pb.Resolution:
        with self.lock:
            times_applied = self.times_applied[request.idempotency_key]
        if times_applied == 0:
            return pb.Resolution(not_applied=pb.NotApplied())
        return pb.Resolution(applied=build_output(request, times_applied))

    def apply_phase(
        self, phase: pb.Phase, call: pb.Call, context: grpc.ServicerContext
    ) -> pb.Outcome:
        if call.phase != phase:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the phase does not match the method")
        if call.operation == "refuse":
            return pb.Outcome(refused=pb.Reason(reason="insufficient funds"))
        with self.lock:
            self.times_applied[call.idempotency_key] += 1
            times_applied = self.times_applied[call.idempotency_key]
        if call.operation == "lose" and times_applied == 1:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
        return pb.Outcome(applied=build_output(call, times_applied))


def main() -> None:
    server = grpc.server(ThreadPoolExecutor(max_workers=8))
    add_ParticipantServicer_to_server(Bank(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
