"""Reads parts of a model's files from the Hugging Face Hub, or from the mirror that HF_ENDPOINT names."""

import os
import urllib.request
from pathlib import Path
from urllib.parse import quote, unquote, urljoin

import urllib3
from urllib3.util import Url, parse_url

from oomwatch import __version__
from oomwatch.records.errors import UserError
from oomwatch.sources.model_files import hugging_face_home

PARALLEL_REQUESTS = 8
_MOST_REDIRECTS = 5
_TIMEOUT = urllib3.Timeout(connect=5, read=15)


def is_offline() -> bool:
    values = (os.environ.get(name, "") for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))
    return any(value.upper() in ("1", "ON", "YES", "TRUE") for value in values)


class HubFiles:
    """One revision of one model. Safe to use from several threads."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self._model = model
        endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._home = _checked(endpoint, "HF_ENDPOINT")
        self._base = f"{endpoint}/{model}/resolve/{quote(revision or 'main', safe='')}"
        self._token = _read_token()
        self._pools: dict[str | None, urllib3.PoolManager] = {}

    def describe(self, name: str) -> str:
        return f"{name} of {self._model} at {self._home.host}"

    def read(self, name: str, start: int, length: int) -> bytes | None:
        url = f"{self._base}/{quote(name)}"
        try:
            for _ in range(_MOST_REDIRECTS + 1):
                response = self._get(url, start, length)
                try:
                    location = response.get_redirect_location()
                    if not location:
                        return self._body(response, name, start, length)
                finally:
                    # Whatever is unread may be gigabytes of weights.
                    response.close()
                    response.release_conn()
                url = urljoin(url, location)
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            raise UserError(f"can't fetch {self.describe(name)}: {_reason(error)}") from None
        raise UserError(f"can't fetch {self.describe(name)}: more than {_MOST_REDIRECTS} redirects")

    def _get(self, url: str, start: int, length: int) -> urllib3.BaseHTTPResponse:
        target = _checked(url, "a redirect")
        headers = {
            "Range": f"bytes={start}-{start + length - 1}",
            "Accept-Encoding": "identity",
            "User-Agent": f"oomwatch/{__version__}",
        }
        if self._token and _origin(target) == _origin(self._home):
            headers["Authorization"] = f"Bearer {self._token}"
        return self._pool(target).request(
            "GET", url, headers=headers, redirect=False, retries=False, preload_content=False, timeout=_TIMEOUT
        )

    def _body(self, response: urllib3.BaseHTTPResponse, name: str, start: int, length: int) -> bytes | None:
        if response.status == 206:
            return response.read(length)
        if response.status == 200:  # the server ignores ranges
            return response.read(start + length)[start:]
        if response.status == 416:
            return b""
        if response.status == 404:
            return None
        hint = ""
        if response.status in (401, 403):
            hint = "; no such model, or " + ("HF_TOKEN has no access to it" if self._token else "it needs HF_TOKEN")
        raise UserError(f"can't fetch {self.describe(name)}: HTTP {response.status}{hint}")

    def _pool(self, target: Url) -> urllib3.PoolManager:
        proxies = urllib.request.getproxies()
        proxy = proxies.get(target.scheme or "") or proxies.get("all")
        if proxy and urllib.request.proxy_bypass(target.netloc or ""):
            proxy = None
        if proxy not in self._pools:
            self._pools[proxy] = _make_pool(proxy)
        return self._pools[proxy]


def _make_pool(proxy: str | None) -> urllib3.PoolManager:
    # OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR.
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or None
    folder = bundle if bundle and os.path.isdir(bundle) else None
    file = None if folder else bundle
    if proxy is None:
        return urllib3.PoolManager(maxsize=PARALLEL_REQUESTS, ca_certs=file, ca_cert_dir=folder)
    address = _checked(proxy if "://" in proxy else f"http://{proxy}", "the proxy")
    headers = urllib3.make_headers(proxy_basic_auth=unquote(address.auth)) if address.auth else None
    url = address._replace(auth=None).url
    return urllib3.ProxyManager(
        url, proxy_headers=headers, maxsize=PARALLEL_REQUESTS, ca_certs=file, ca_cert_dir=folder
    )


def _checked(url: str, what: str) -> Url:
    """The message leaves the address out, since it may hold a password."""
    try:
        parsed = parse_url(url)
    except ValueError:
        parsed = Url()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UserError(f"{what} is no http or https address")
    return parsed


def _origin(url: Url) -> tuple[str | None, str | None, int]:
    return url.scheme, url.host, url.port or (443 if url.scheme == "https" else 80)


def _read_token() -> str | None:
    token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN")
    if not token:
        try:
            token = Path(os.environ.get("HF_TOKEN_PATH") or hugging_face_home() / "token").read_text()
        except (OSError, ValueError):
            return None
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise UserError("the Hugging Face token has characters that no token has")
    return token or None


def _reason(error: BaseException) -> str:
    """The innermost error, which has no address with a signature in it."""
    while inner := error.__cause__ or next((each for each in error.args if isinstance(each, Exception)), None):
        error = inner
    return str(getattr(error, "strerror", None) or error)[:200]
