"""An adapter that reports what it can reach, for the tests of the sandbox."""

import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from wit_world import exports
from wit_world.imports.types import (
    Call,
    Description,
    Mode,
    Needs,
    Operation,
    Outcome,
    Outcome_Applied,
    Outcome_Refused,
    Phase,
    Resolution,
    Resolution_CannotTell,
)


def probe_files(_input: str) -> object:
    """Returns the readable paths. Fails only if all are denied, so one denial hides no leak."""
    attempts: dict[str, Callable[[], object]] = {
        "/": lambda: os.listdir("/"),
        ".": lambda: os.listdir("."),
        "/etc/hostname": lambda: Path("/etc/hostname").read_bytes().decode(errors="replace"),
    }
    found, denials = {}, []
    for path, attempt in attempts.items():
        try:
            found[path] = attempt()
        except OSError as error:
            denials.append(str(error))
    if not found:
        raise OSError("; ".join(denials))
    return found


def probe_environment(_input: str) -> object:
    """Returns the environment variables that the adapter can see."""
    return dict(os.environ)


def probe_socket(step_input: str) -> object:
    """Connects to the loopback `port` in the JSON `step_input`."""
    port = json.loads(step_input)["port"]
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM) as connection:
        connection.connect(("127.0.0.1", port))
    return {"connected": port}


def print_input(step_input: str) -> object:
    """Writes `step_input` to standard output and standard error."""
    for stream in (sys.stdout, sys.stderr):
        print(step_input, file=stream, flush=True)
    return None


OPERATIONS = {
    "files": probe_files,
    "environment": probe_environment,
    "socket": probe_socket,
    "print": print_input,
}


def run_operation(call: Call) -> Outcome:
    """Runs the operation that `call` names. Any exception becomes a refusal."""
    try:
        return Outcome_Applied(json.dumps(OPERATIONS[call.operation](call.input)))
    except Exception as error:
        return Outcome_Refused(f"{type(error).__name__}: {error}")


class Participant(exports.Participant):
    def describe(self, settings: str) -> Description:
        return Description(
            problems=[],
            operations=[Operation(name, list(Mode), list(Phase)) for name in OPERATIONS],
            needs=Needs(urls=[], secrets=[], cache=False),
            reusable=False,
        )

    def prepare(self, call: Call) -> Outcome:
        return run_operation(call)

    def commit(self, call: Call) -> Outcome:
        return run_operation(call)

    def compensate(self, call: Call) -> Outcome:
        return Outcome_Applied("null")

    def resolve(self, call: Call, phase: Phase) -> Resolution:
        return Resolution_CannotTell("nothing is recorded")
