"""Short ways to run batches, for a `Client` of tests/harness/site.py."""

import json

from benchmarks.services import until

ENDINGS = ("completed", "failed", "cancelled", "expired")


def jsonl(bodies, url="/v1/completions"):
    lines = ({"custom_id": f"line-{n}", "method": "POST", "url": url, "body": body} for n, body in enumerate(bodies))
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def upload(client, data, name="night.jsonl"):
    reply = client.post("/v1/files", data={"purpose": "batch"}, files={"file": (name, data)})
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


def start(client, data, endpoint="/v1/completions", **fields):
    """`data` is a file's bytes, or a list of bodies."""
    file = upload(client, data if isinstance(data, bytes) else jsonl(data, endpoint))
    reply = client.post("/v1/batches", json={"input_file_id": file, "endpoint": endpoint} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["id"]


def state(client, batch_id):
    return client.get(f"/v1/batches/{batch_id}").json()


def ended(client, batch_id):
    return until(lambda: (batch := state(client, batch_id))["status"] in ENDINGS and batch)


def results(client, batch_id):
    """Waits for the batch's end. Returns it, and the lines of its output and its errors by their custom_id."""
    batch = ended(client, batch_id)
    files = (batch["output_file_id"], batch["error_file_id"])
    output, errors = (
        [*map(json.loads, client.get(f"/v1/files/{f}/content").content.splitlines())] if f else [] for f in files
    )
    names = [line["custom_id"] for line in output + errors]
    assert len(set(names)) == len(names)
    assert batch["request_counts"] == {"total": len(names), "completed": len(output), "failed": len(errors)}
    return batch, *({line["custom_id"]: line for line in lines} for lines in (output, errors))
