"""The optional token: as a bearer token for programs, and as the password of Basic authentication for browsers."""

import base64
import hashlib
import hmac

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from oomwatch.server.errors import error_response

OPEN_PATH = "/healthz"
REFUSAL = "This oomwatch needs its token: send 'Authorization: Bearer TOKEN', or give it as the password in a browser."


class RequireToken:
    """A browser repeats Basic credentials by itself for polling and links, and keeps them out of every URL."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._digest = _digest(token.encode(errors="surrogateescape"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == OPEN_PATH or self._admits(scope):
            await self._app(scope, receive, send)
            return
        refusal = error_response(Request(scope), 401, REFUSAL)
        refusal.headers.append("WWW-Authenticate", 'Basic realm="oomwatch: the token is the password", charset="UTF-8"')
        refusal.headers.append("WWW-Authenticate", 'Bearer realm="oomwatch"')
        await refusal(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        return hmac.compare_digest(_digest(_offered(dict(scope["headers"]).get(b"authorization", b""))), self._digest)


def _offered(header: bytes) -> bytes:
    scheme, _, value = header.partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except ValueError:
        return b""


def _digest(secret: bytes) -> bytes:
    """Of equal length, so that comparing doesn't give away the token's."""
    return hashlib.sha256(secret).digest()
