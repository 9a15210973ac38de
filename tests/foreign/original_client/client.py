"""Drives a server through the original gRPC definitions alone, and exits non-zero on a mismatch.

The server needs a participant named `bank` that accepts everything.
"""

import argparse
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

import grpc
import transaction_pb2 as pb
from transaction_pb2_grpc import TransactionServiceStub

RESOURCES = ["account-a", "account-b"]
TIMEOUT_SECONDS = 30


class Client:
    def __init__(self, channel: grpc.Channel, token: str) -> None:
        self.stub = TransactionServiceStub(channel)
        self.options: dict[str, Any] = {
            "metadata": [("authorization", f"Bearer {token}")],
            "timeout": TIMEOUT_SECONDS,
        }

    def create(self, transaction: str, resources: list[str]) -> pb.CreateTransactionResponse:
        request = pb.CreateTransactionRequest(
            transaction_id=transaction,
            created_at=int(time.time()),
            participants=[
                pb.TransactionParticipant(
                    service_name="bank", resource_id=resource, phase=pb.PHASE_PREPARE
                )
                for resource in resources
            ],
            description="a transfer",
            timeout_seconds=120,
        )
        reply: pb.CreateTransactionResponse = self.stub.CreateTransaction(request, **self.options)
        return reply

    def get_status(self, transaction: str) -> pb.TransactionStatus:
        request = pb.GetTransactionStatusRequest(transaction_id=transaction)
        reply: pb.TransactionStatus = self.stub.GetTransactionStatus(request, **self.options)
        return reply

    def commit(self, transaction: str) -> pb.TransactionStatus:
        request = pb.CommitTransactionRequest(transaction_id=transaction)
        reply: pb.TransactionStatus = self.stub.CommitTransaction(request, **self.options)
        return reply

    def rollback(self, transaction: str) -> pb.TransactionStatus:
        request = pb.RollbackTransactionRequest(transaction_id=transaction)
        reply: pb.TransactionStatus = self.stub.RollbackTransaction(request, **self.options)
        return reply

    def list_participants(self, transaction: str) -> list[pb.ParticipantStatus]:
        request = pb.GetTransactionParticipantsRequest(transaction_id=transaction)
        return list(self.stub.GetTransactionParticipants(request, **self.options).participants)


def expect(label: str, actual: object, expected: object) -> None:
    """Exits with an error unless `actual` equals `expected`. `label` names the check."""
    if actual != expected:
        sys.exit(f"{label}: expected {expected!r}, got {actual!r}")
    print(f"ok: {label}")


def expect_error(label: str, call: Callable[[], object], expected: grpc.StatusCode) -> None:
    code = grpc.StatusCode.OK
    try:
        call()
    except grpc.RpcError as error:
        code = error.code()
    expect(label, code, expected)


def expect_participants(label: str, actual: list[pb.ParticipantStatus], state: int) -> None:
    expect(
        label,
        [
            (participant.service_name, participant.resource_id, participant.state)
            for participant in actual
        ],
        [("bank", resource, state) for resource in RESOURCES],
    )


def create_prepared(client: Client) -> pb.CreateTransactionResponse:
    """Creates a transaction over `RESOURCES`, and waits until it is prepared."""
    transaction = str(uuid.uuid4())
    created = client.create(transaction, RESOURCES)
    expect("the id is the caller's", created.transaction_id, transaction)
    expect("the status has the same id", created.status.transaction_id, transaction)
    expect("the transaction has a creation time", created.created_at > 0, True)

    deadline = time.monotonic() + TIMEOUT_SECONDS
    status = client.get_status(transaction)
    while status.state == pb.STATE_ACTIVE and time.monotonic() < deadline:
        time.sleep(0.02)
        status = client.get_status(transaction)
    expect("the transaction becomes prepared", status.state, pb.STATE_PREPARED)
    expect_participants("both prepare", list(status.participants), pb.PARTICIPANT_PREPARE_SUCCESS)
    return created


def check_commit_and_repeated_create(client: Client) -> None:
    created = create_prepared(client)
    transaction = created.transaction_id
    expect("commit", client.commit(transaction).state, pb.STATE_COMMITTED)
    participants = client.list_participants(transaction)
    expect_participants("both commit", participants, pb.PARTICIPANT_COMMIT_SUCCESS)

    repeated = client.create(transaction, RESOURCES)
    expect(
        "a repeated create returns the same transaction",
        (repeated.transaction_id, repeated.created_at, repeated.status.state),
        (transaction, created.created_at, pb.STATE_COMMITTED),
    )
    expect_error(
        "a changed create",
        lambda: client.create(transaction, ["account-a", "account-c"]),
        grpc.StatusCode.ALREADY_EXISTS,
    )


def check_rollback(client: Client) -> None:
    transaction = create_prepared(client).transaction_id
    expect("rollback", client.rollback(transaction).state, pb.STATE_ROLLED_BACK)
    participants = client.list_participants(transaction)
    expect_participants("both roll back", participants, pb.PARTICIPANT_ROLLBACK_SUCCESS)
    expect_error(
        "a commit after a rollback",
        lambda: client.commit(transaction),
        grpc.StatusCode.FAILED_PRECONDITION,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="HOST:PORT, with or without http://")
    parser.add_argument("token")
    arguments = parser.parse_args()

    address = arguments.address.removeprefix("http://")
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        client = Client(channel, arguments.token)
        check_commit_and_repeated_create(client)
        check_rollback(client)
        unknown_id = str(uuid.uuid4())
        expect_error(
            "an unknown id", lambda: client.get_status(unknown_id), grpc.StatusCode.NOT_FOUND
        )
        unauthenticated_client = Client(channel, f"not-{arguments.token}")
        expect_error(
            "a wrong token",
            lambda: unauthenticated_client.get_status(unknown_id),
            grpc.StatusCode.UNAUTHENTICATED,
        )


if __name__ == "__main__":
    main()
