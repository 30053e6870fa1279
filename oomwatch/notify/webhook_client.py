"""One POST to the webhook's receiver. Its URL is a secret, so no message here quotes it or an error that might."""

import ipaddress
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

import urllib3
from urllib3.util import Retry, Url, parse_url

from oomwatch import __version__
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
        try:
            self._url = parse_url(url.strip())
        except ValueError:
            self._url = Url()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise UserError("--webhook-url must be an http:// or https:// URL with a host")
        # urllib3's own warnings quote the URL.
        logging.getLogger("urllib3").setLevel(logging.CRITICAL)

    def post(self, message: object, key: str) -> DeliveryError | None:
        """Redirects are not followed and the answer's body is not read."""
        headers = {"Content-Type": "application/json", "User-Agent": f"oomwatch/{__version__}", "Idempotency-Key": key}
        if self._url.auth:
            headers |= urllib3.make_headers(basic_auth=unquote(self._url.auth, "latin-1"))
        try:
            with self._pool() as pool:
                response = pool.urlopen(
                    "POST",
                    self._url._replace(auth=None, fragment=None).url,
                    body=json.dumps(message).encode(),
                    headers=headers,
                    timeout=TIMEOUT_SECONDS,
                    retries=False,
                    redirect=False,
                    preload_content=False,
                )
                response.close()
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            return DeliveryError(_reason(error))
        if 200 <= response.status < 300:
            return None
        refused = response.status < 500 and response.status not in _TRY_AGAIN
        return DeliveryError(f"HTTP {response.status}", refused, _retry_after(response.headers.get("Retry-After")))

    def _pool(self) -> urllib3.PoolManager:
        from urllib.request import getproxies, proxy_bypass

        host = str(self._url.host)
        proxy = getproxies().get(str(self._url.scheme))
        if not proxy or _is_local(host) or proxy_bypass(host):
            return urllib3.PoolManager()
        address = parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=unquote(address.auth, "latin-1")) if address.auth else None
        return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=headers)


def _is_local(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _retry_after(header: str | None) -> float | None:
    with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return None if header is None else Retry().parse_retry_after(header)
    return None


def _reason(error: Exception) -> str:
    errors = urllib3.exceptions
    reasons = (
        (errors.NameResolutionError, "its host name is unknown"),
        (errors.NewConnectionError, "no connection"),
        (errors.TimeoutError, f"no answer in {TIMEOUT_SECONDS:.0f} s"),
        (errors.SSLError, "its TLS certificate or handshake failed"),
        (errors.ProxyError, "the proxy failed"),
    )
    return next((reason for kind, reason in reasons if isinstance(error, kind)), "the connection broke")
