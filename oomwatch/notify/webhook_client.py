"""One POST to the webhook's receiver. Its URL is a secret, so no message here quotes it or an error that might."""

import json
from contextlib import suppress
from dataclasses import dataclass

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry, parse_url

from oomwatch.net.client import Client, NoAnswer
from oomwatch.records.errors import UserError

TIMEOUT_SECONDS = 10.0
_TRY_AGAIN = (408, 425, 429)


@dataclass(frozen=True, slots=True)
class DeliveryError:
    reason: str
    # The receiver answered that the request itself is wrong.
    refused: bool = False
    retry_after: float | None = None


class WebhookClient:
    def __init__(self, url: str) -> None:
        self._url, usable = url.strip(), False
        with suppress(ValueError):
            parts = parse_url(self._url)
            usable = parts.scheme in ("http", "https") and bool(parts.host)
        if not usable:
            raise UserError("--webhook-url must be an http:// or https:// URL with a host")

    def post(self, message: object, key: str) -> DeliveryError | None:
        """Redirects are not followed and the answer's body is not read."""
        headers = {"Content-Type": "application/json", "Idempotency-Key": key}
        try:
            response = Client(self._url, proxy=True).open("", TIMEOUT_SECONDS, headers, json.dumps(message).encode())
        except NoAnswer as error:
            return DeliveryError(f"the receiver {error.what}")
        response.close()
        if 200 <= response.status < 300:
            return None
        refused = response.status < 500 and response.status not in _TRY_AGAIN
        return DeliveryError(f"HTTP {response.status}", refused, _retry_after(response.headers.get("Retry-After")))


def _retry_after(header: str | None) -> float | None:
    with suppress(InvalidHeader, ValueError, OverflowError):
        return None if header is None else Retry().parse_retry_after(header)
    return None
