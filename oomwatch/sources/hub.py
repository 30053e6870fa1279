"""Reads parts of a model's files from the Hugging Face Hub. Nothing is written to the cache, which vLLM shares."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import huggingface_hub as hub

from oomwatch.engine.redaction import redact
from oomwatch.records.errors import UserError

_TIMEOUT_SECONDS, _PIECE_BYTES = 15, 2**16


def is_offline() -> bool:
    values = (os.environ.get(name, "") for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))
    return any(value.upper() in ("1", "ON", "YES", "TRUE") for value in values)


@dataclass(frozen=True, slots=True)
class HubFiles:
    """The library's own header reader isn't used: from a mirror that ignores ranges, it loads whole shards."""

    model: str
    revision: str | None

    def describe(self, name: str) -> str:
        return f"{name} of {self.model} at {redact(os.environ.get('HF_ENDPOINT') or 'huggingface.co')}"

    def read(self, name: str, start: int, length: int) -> bytes | None:
        data, token = bytearray(), ""
        try:
            token = hub.get_token() or ""
            if not (token.isascii() and token.isprintable()):
                raise ValueError("the Hugging Face token holds characters that are not allowed")
            headers = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
            headers |= {"Authorization": f"Bearer {token}"} if token else {}
            with _get(hub.hf_hub_url(self.model, name, revision=self.revision), headers) as (status, pieces):
                # A server that ignores the range sends the whole file.
                skipped = start if status == 200 else 0
                while status in (200, 206) and len(data) < skipped + length and (piece := next(pieces, None)):
                    data += piece
        # The library's errors come from requests, httpx or httpx2, depending on its version.
        except Exception as error:
            raise UserError(f"can't fetch {self.describe(name)}: {_reason(error)}") from None
        if status in (200, 206, 404, 416):
            return None if status == 404 else bytes(data[skipped : skipped + length])
        need = "the token has no access to it" if token else "it needs HF_TOKEN or --hf-token"
        hint = f". There is no such model, or {need}" if status in (401, 403) else ""
        raise UserError(f"can't fetch {self.describe(name)}: HTTP {status}{hint}")


@contextlib.contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[tuple[int, Iterator[bytes]]]:
    """The status and the body. Before huggingface_hub 1.0, which vLLM 0.19 can't use, the session is of requests."""
    # requests and httpx each read only their own variable for the certificates.
    names = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
    if bundle := next(filter(None, map(os.environ.get, names)), None):
        os.environ[names[0]] = os.environ["SSL_CERT_DIR" if os.path.isdir(bundle) else names[2]] = bundle
    session: Any = hub.get_session()
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as response:
            yield response.status_code, response.iter_bytes(_PIECE_BYTES)
    else:
        with session.get(url, headers=headers, timeout=_TIMEOUT_SECONDS, stream=True) as response:
            yield response.status_code, response.iter_content(_PIECE_BYTES)


def _reason(error: BaseException) -> str:
    """The innermost error, which has no address with a signature in it."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return redact(str(getattr(error, "strerror", None) or error))[:200]
