"""Sends one signed event, in the form that Standard Webhooks specifies."""

import base64
import hmac
import time

import aiohttp

from requests_app.core import addresses, outbound
from requests_app.models import Delivery, Webhook
from requests_app.models.fields import compact_json
from requests_app.operations.webhooks import SECRET_PREFIX

TIMEOUT_SECONDS = 10


def new_session() -> aiohttp.ClientSession:
    return outbound.new_session(addresses.WEBHOOKS, TIMEOUT_SECONDS, {"Content-Type": "application/json"})


async def send(session: aiohttp.ClientSession, webhook: Webhook, delivery: Delivery) -> tuple[bool, str]:
    """Returns whether the receiver took the event, and a sentence that says what happened. Its reply is not read."""
    event = {"id": delivery.event_id, "object": "event", "type": delivery.type}
    body = compact_json(event | {"created_at": int(delivery.created_at.timestamp()), "data": delivery.data})
    now, key = int(time.time()), base64.b64decode(webhook.secret.removeprefix(SECRET_PREFIX))
    signature = base64.b64encode(hmac.digest(key, f"{delivery.event_id}.{now}.{body}".encode(), "sha256")).decode()
    headers = {"webhook-id": delivery.event_id, "webhook-timestamp": str(now), "webhook-signature": f"v1,{signature}"}
    try:
        async with session.post(webhook.url, data=body.encode(), headers=headers, allow_redirects=False) as reply:
            redirect = ", and redirects are not followed" * (300 <= reply.status < 400)
            return 200 <= reply.status < 300, f"The receiver answered {reply.status}{redirect}."
    except TimeoutError:
        return False, f"The receiver did not answer within {TIMEOUT_SECONDS} s."
    except aiohttp.ClientConnectorError as error:
        return False, f"Cannot connect: {outbound.cause_of(error)}."
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return False, f"The call failed with {type(error).__name__}."
