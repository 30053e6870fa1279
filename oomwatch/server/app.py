"""The HTTP application: API, exporter, page and docs, behind the token and the request limits."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response

from oomwatch import __version__
from oomwatch.server.access import RequireToken
from oomwatch.server.api import api_router
from oomwatch.server.backend import Backend
from oomwatch.server.exporter import CONTENT_TYPE, render_metrics
from oomwatch.server.page import page_router
from oomwatch.server.request_limits import RateLimit, RequestQueues


def create_app(backend: Backend, token: str | None = None) -> FastAPI:
    # No redirects and no built-in docs: the first would lose a proxy's path prefix, the second needs a CDN.
    app = FastAPI(title="oomwatch", version=__version__, openapi_url=None, redirect_slashes=False)

    @app.get("/healthz", operation_id="healthz", summary="Whether oomwatch itself is alive")
    async def healthz() -> Response:
        """Says nothing of vLLM or of any source, and needs no token."""
        return JSONResponse({"status": "ok"})

    app.add_api_route("/healthz", healthz, methods=["HEAD"], include_in_schema=False)

    @app.get("/metrics", operation_id="metrics", summary="Prometheus metrics")
    def metrics() -> Response:
        """Scraping resets nothing."""
        return Response(render_metrics(backend.snapshot()), media_type=CONTENT_TYPE)

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> Response:
        from oomwatch.server.openapi import document

        return JSONResponse(document(app, secured=bool(token)))

    @app.get("/docs", include_in_schema=False)
    def docs() -> Response:
        from oomwatch.server.openapi import docs_page, document

        return HTMLResponse(docs_page(document(app, secured=bool(token))))

    @app.exception_handler(RequestValidationError)
    async def refuse(request: Request, error: RequestValidationError) -> Response:
        problems = (f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return JSONResponse({"detail": "; ".join(problems)}, 422)

    app.include_router(api_router(backend))
    app.include_router(page_router(backend), include_in_schema=False)
    app.add_middleware(RequestQueues)
    if token:
        app.add_middleware(RequireToken, token=token)
    app.add_middleware(RateLimit)
    return app
