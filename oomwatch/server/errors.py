"""An error as a page for a browser, and as JSON for every other client."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from oomwatch.report.html import render_document

_MEANINGS = {
    401: "The token is missing or wrong.",
    404: "No incident has that id.",
    422: "A parameter is unusable. `detail` says which one, and why.",
    429: "Too many requests are waiting. `Retry-After` says when to come back.",
}
_ERROR = {"type": "object", "properties": {"detail": {"type": "string"}}, "required": ["detail"]}


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return these errors as a route's `responses`, for the OpenAPI document."""
    content = {"application/json": {"schema": _ERROR}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}


def error_response(request: Request, status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    accepted = request.headers.get("accept", "")
    if "text/html" not in accepted or "application/json" in accepted:
        return JSONResponse({"detail": detail}, status, headers)
    # Relative, so that the link holds behind a path prefix.
    home = "./" + "../" * (request.scope["raw_path"].count(b"/") - 1)
    page = render_document("error.html", status=HTTPStatus(status), detail=detail, home=home)
    return HTMLResponse(page, status, headers)
