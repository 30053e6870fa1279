"""The HTTP application: API, exporter, page and docs, behind the token."""

from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from oomwatch import __version__
from oomwatch.report.html import render_fragment
from oomwatch.server.access import RequireToken
from oomwatch.server.api import api_router
from oomwatch.server.backend import Backend
from oomwatch.server.errors import documented, error_response
from oomwatch.server.exporter import CONTENT_TYPE, render_metrics
from oomwatch.server.page import page_router

DESCRIPTION = (
    "Where a vLLM server's memory went, in which phase, and what to change. Sizes are bytes and times are Unix "
    "seconds. What isn't known is null. Later versions may add fields."
)


class Health(BaseModel):
    status: Literal["ok"]


def create_app(backend: Backend, token: str | None = None) -> FastAPI:
    # No redirects and no built-in docs: the first would lose a proxy's path prefix, the second needs a CDN.
    app = FastAPI(
        title="oomwatch",
        version=__version__,
        description=DESCRIPTION,
        servers=[{"url": "."}],
        openapi_url=None,
        redirect_slashes=False,
        responses=documented(401, 429) if token else documented(429),
        generate_unique_id_function=lambda route: route.name,
    )

    @app.get("/healthz", summary="Whether oomwatch itself is alive")
    async def healthz() -> Health:
        """Says nothing of vLLM or of any source, and needs no token."""
        return Health(status="ok")

    @app.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """Scraping resets nothing."""
        return Response(render_metrics(backend.snapshot()), media_type=CONTENT_TYPE)

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> dict[str, Any]:
        spec = app.openapi()
        # An answer has every field, also those that have a default.
        for record in spec["components"]["schemas"].values():
            record["required"] = list(record["properties"])
        if token:
            schemes = {name: {"type": "http", "scheme": name} for name in ("bearer", "basic")}
            spec["components"]["securitySchemes"], spec["security"] = schemes, [{name: []} for name in schemes]
            spec["paths"]["/healthz"]["get"]["security"] = []
            spec["paths"]["/healthz"]["get"]["responses"].pop("401", None)
        return spec

    @app.get("/docs", include_in_schema=False)
    def docs() -> Response:
        return HTMLResponse(render_fragment("api.html", spec=openapi()))

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        return error_response(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def refuse_parameters(request: Request, error: RequestValidationError) -> Response:
        return error_response(request, 422, "; ".join(f"{one['loc'][-1]}: {one['msg']}" for one in error.errors()))

    app.include_router(api_router(backend))
    app.include_router(page_router(backend))
    if token:
        app.add_middleware(RequireToken, token=token)
    return app
