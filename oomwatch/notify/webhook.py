"""An incident as a request to the webhook."""

import json
from contextlib import suppress
from functools import partial
from urllib.parse import quote

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from oomwatch.net.client import Client, NoAnswer
from oomwatch.notify.delivery import DeliveryError, Receiver, verdict_of
from oomwatch.records.codec import to_json
from oomwatch.records.incident import Incident
from oomwatch.report.slack import slack_message

TIMEOUT_SECONDS = 10.0
_TRY_AGAIN = (408, 425, 429)


def webhook(url: str, format: str) -> Receiver:
    return Receiver("the webhook", "webhook", partial(_send, url, format))


def _send(url: str, format: str, incident: Incident, link: str | None, count: int) -> DeliveryError | None:
    if format == "slack":
        message = slack_message(incident, link, count)
    else:
        message = {**to_json(incident), "report_url": link, "grouped": count}
    return post(url, message, key=quote(f"{incident.id}-{verdict_of(incident)}"))


def post(url: str, message: object, key: str) -> DeliveryError | None:
    """Redirects are not followed and the answer's body is not read."""
    headers = {"Content-Type": "application/json", "Idempotency-Key": key}
    try:
        response = Client(url, proxy=True).open("", TIMEOUT_SECONDS, headers, json.dumps(message).encode())
    except NoAnswer as error:
        return DeliveryError(f"the receiver {error.what}")
    response.close()
    if 200 <= response.status < 300:
        return None
    refused, retry_after = response.status < 500 and response.status not in _TRY_AGAIN, None
    with suppress(InvalidHeader, ValueError, OverflowError):
        retry_after = Retry().get_retry_after(response)
    return DeliveryError(f"HTTP {response.status}", refused, retry_after)
