"""Where vLLM's HTTP server is."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from oomwatch.engine.processes import DEFAULT_PORT
from oomwatch.engine.replica import is_headless
from oomwatch.net.client import Client, is_loopback
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch


@dataclass(frozen=True, slots=True)
class Address:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    tls: bool = False
    # The path under which a proxy serves it.
    prefix: str = ""
    # "user:password", as the URL spells it.
    credentials: str | None = field(default=None, repr=False)
    unix_socket: str | None = None

    def __str__(self) -> str:
        """Without the credentials."""
        if self.unix_socket:
            return f"unix:{self.unix_socket}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}{self.prefix}"

    def client(self) -> Client:
        if self.unix_socket:
            return Client("http://localhost", unix_socket=self.unix_socket)
        url = str(self).replace("//", f"//{self.credentials}@", 1) if self.credentials else str(self)
        # A server's certificate is for its public name, and nobody can stand in between on loopback.
        return Client(url, cert_reqs="CERT_NONE" if is_loopback(self.host) else "CERT_REQUIRED")


def parse_url(url: str) -> Address:
    """Takes what people paste: no scheme, or a trailing /v1 or /metrics."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname or "", parts.port
        plain = re.fullmatch(r"[\w.:%-]+", host) and re.fullmatch(r"[!-~]*", parts.path) and host.encode("idna")
        if not plain or parts.scheme not in ("http", "https") or port == 0 or host.isdigit():
            raise ValueError
    except ValueError:
        shown = re.sub(r"[^/]*@", "", url)[:100]
        raise UserError(f"--vllm-url: {shown!r} is not an HTTP address such as http://127.0.0.1:8000") from None
    tls = parts.scheme == "https"
    return Address(
        _reachable(host),
        port or (443 if tls else 80),
        tls,
        prefix=re.sub(r"(/v1|/metrics)?/*$", "", parts.path),
        credentials=f"{parts.username}:{parts.password or ''}" if parts.username else None,
    )


def address_of(flags: dict[str, str]) -> Address | None:
    """Where a server with these flags listens. None for a headless one, whose engines serve another node."""
    if is_headless(Launch(flags=flags)):
        return None
    text = flags.get("--port", "")
    port = int(text) if re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536 else DEFAULT_PORT
    return Address(_reachable(flags.get("--host", "")), port, "--ssl-certfile" in flags, unix_socket=flags.get("--uds"))


def _reachable(host: str) -> str:
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
