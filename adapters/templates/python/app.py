"""An Assent adapter that posts each phase of a step to an HTTP service."""

import json
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import http
from wit_world.imports.types import (
    Call,
    Description,
    Later,
    Mode,
    Needs,
    Operation,
    Outcome,
    Outcome_Applied,
    Outcome_Refused,
    Outcome_Retry,
    Outcome_Unknown,
    Phase,
    Resolution,
    Resolution_Applied,
    Resolution_CannotTell,
    Resolution_NotApplied,
    Resolution_Retry,
)


class Participant(exports.Participant):
    def describe(self, settings: str) -> Description:
        problems, urls = [], []
        try:
            urls.append(read_service_url(settings))
        except ValueError:
            problems.append('set `url` to an address such as "http://127.0.0.1:9001"')
        return Description(
            problems=problems,
            # No phase is declared idempotent, so the host calls `resolve` before it repeats
            # one. `assent adapter test` checks these declarations against the service.
            operations=[Operation(name=None, modes=list(Mode), idempotent=[])],
            needs=Needs(urls=urls, secrets=[], cache=False),
            reusable=True,
        )

    def prepare(self, call: Call) -> Outcome:
        return perform_phase(call, "prepare")

    def commit(self, call: Call) -> Outcome:
        return perform_phase(call, "commit")

    def compensate(self, call: Call) -> Outcome:
        return perform_phase(call, "compensate")

    def resolve(self, call: Call, phase: Phase) -> Resolution:
        """Asks the service whether `phase` was applied. Replace this with its own lookup API."""
        try:
            status, body = send_request(call, "GET", f"{phase.name.lower()}/status", "")
        except Err as error:
            return Resolution_Retry(Later(error.value.value, delay_ms=None))
        match status, parse_json(body):
            case 200, {"applied": True} as status_reply:
                return Resolution_Applied(format_json(status_reply.get("output")))
            case 200, {"applied": False}:
                return Resolution_NotApplied()
            case ((401 | 403 | 429 | 500 | 502 | 503 | 504), _):
                return Resolution_Retry(Later(f"HTTP {status}: {body}", delay_ms=None))
            case _:
                # A 404 may mean that the route is missing, so it is not proof of "not applied".
                return Resolution_CannotTell(f"HTTP {status}: {body}")


def read_service_url(settings: str) -> str:
    """Returns the `url` in the JSON `settings`. Raises `ValueError` if it is not an HTTP URL."""
    url = json.loads(settings).get("url")
    if isinstance(url, str) and url.startswith(("http://", "https://")) and urlsplit(url).hostname:
        return url
    raise ValueError("the setting `url` is not an HTTP URL")


def perform_phase(call: Call, phase: str) -> Outcome:
    """Posts the input of `call` for `phase`, and converts the reply to an outcome."""
    if call.operation in (".", ".."):
        return Outcome_Refused(f'the operation "{call.operation}" cannot be a path segment')
    try:
        status, body = send_request(call, "POST", phase, call.input)
    except Err as error:
        failure: http.Failure = error.value
        if isinstance(failure, http.Failure_NotSent):
            return Outcome_Retry(Later(failure.value, delay_ms=None))
        return Outcome_Unknown(failure.value)

    # A 202 is not finished, and a 207 may list failures.
    if 200 <= status < 300 and status not in (202, 207) and not reports_failure(body):
        is_json = parse_json(body) is not body
        return Outcome_Applied(body if is_json else json.dumps(body or None))
    summary = f"HTTP {status}: {body}"
    match status:
        case 409 | 422:
            return Outcome_Refused(summary)
        case 401 | 403 | 404 | 425 | 429:
            return Outcome_Retry(Later(summary, delay_ms=None))
        case _:
            # Even a 503 may come from a proxy that has already forwarded the request.
            return Outcome_Unknown(summary)


def send_request(call: Call, method: str, path: str, content: str) -> tuple[int, str]:
    """Sends `content` to `{url}/{operation}/{path}`, and returns the reply's status and body."""
    base = (call.endpoint_url or read_service_url(call.settings)).rstrip("/")
    request = http.Request(
        method=method,
        url="/".join(filter(None, [base, call.operation, path])),
        headers=[
            ("Content-Type", "application/json") if content else ("Cache-Control", "no-cache"),
            ("Idempotency-Key", call.idempotency_key),
            ("traceparent", call.traceparent),
        ],
        body=content.encode(),
        http2=False,
    )
    response = http.send(request)
    return response.status, response.body.decode(errors="replace").removeprefix("\ufeff").strip()


def reports_failure(body: str) -> bool:
    """Whether `body` contradicts a success status. Adapt this to the service's own conventions."""
    # Markup is a sign-on page or a SOAP fault, and U+FFFD replaces bytes that are not UTF-8.
    if body.startswith("<") or "\ufffd" in body:
        return True
    fields = parse_json(body)
    return isinstance(fields, dict) and bool(
        fields.get("error")
        or fields.get("errors")
        or fields.get("success") is False
        or ("msg" in fields and fields.get("code", 0) not in (0, 200, "0", "200"))
    )


def parse_json(text: str) -> Any:
    """Parses `text` with exact decimals, or returns it unchanged if it is not JSON."""
    try:
        return json.loads(text, parse_float=Decimal)
    except ValueError:
        return text


def format_json(value: Any) -> str:
    """Serializes `value` as JSON. Unlike `json.dumps`, it writes a `Decimal` as a number."""
    match value:
        case Decimal():
            return str(value)
        case list():
            return f"[{','.join(map(format_json, value))}]"
        case dict():
            members = (f"{json.dumps(key)}:{format_json(item)}" for key, item in value.items())
            return f"{{{','.join(members)}}}"
        case _:
            return json.dumps(value)
