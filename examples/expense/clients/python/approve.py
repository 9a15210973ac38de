"""Approves one round of a claim: approve.py CLAIM ROUND REVIEWER.

Reads ASSENT_URL and ASSENT_TOKEN, and prints the transaction's state.
"""

import json
import os
import sys
import time
import urllib.error
import urllib.request
import uuid


def approve(claim: int, round_: int, reviewer: str) -> str:
    # One id for all attempts, so that a retry cannot approve twice.
    body = {
        "id": str(uuid.uuid4()),
        "flow": "approve-claim",
        "input": {"claim": claim, "round": round_},
        "context": reviewer,
        "wait_seconds": 30,
    }
    request = urllib.request.Request(
        os.environ["ASSENT_URL"] + "/v1/transactions",
        data=json.dumps(body).encode(),
        headers={"Authorization": "Bearer " + os.environ["ASSENT_TOKEN"]},
    )
    for _ in range(10):
        try:
            with urllib.request.urlopen(request, timeout=40) as reply:
                return str(json.load(reply)["state"])
        except urllib.error.HTTPError as error:
            if error.code not in (429, 503):
                sys.exit(error.read().decode())
        except OSError:
            pass
        time.sleep(1)
    sys.exit(f"no answer; look up the transaction {body['id']} before approving again")


if __name__ == "__main__":
    print(approve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
