"""The board's routes. Each of them needs the token."""

import secrets
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ding_like.entry.board.views import Views
from ding_like.errors import UsageError

_STATIC = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def make_app(views: Views, token: str) -> Starlette:
    async def guard(request: Request, respond: Any) -> Response:
        has_token = secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode())
        response: Response = await respond(request) if has_token else Response(status_code=403)
        response.headers.update(_HEADERS)
        return response

    def data(view: Callable[..., Any], *names: str) -> Callable[[Request], Response]:
        def respond(request: Request) -> Response:
            try:
                return JSONResponse(view(*(request.query_params.get(name, "") for name in names)))
            except UsageError as error:
                return JSONResponse({"error": str(error)}, 404)

        return respond

    def file(path: Path) -> Route:
        return Route(f"/{path.name}", lambda request: FileResponse(path))

    page = (_STATIC / "index.html").read_text("utf-8").replace("TOKEN", token)
    plotly = Path(str(files("plotly") / "package_data" / "plotly.min.js"))
    routes = [
        Route("/", lambda request: HTMLResponse(page)),
        Route("/api/runs", data(views.runs, "filter")),
        Route("/api/returns", data(views.returns, "filter")),
        Route("/api/run", data(views.run, "name", "metric", "node")),
        *map(file, [plotly, *_STATIC.glob("*.js"), *_STATIC.glob("*.css")]),
    ]
    return Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)])
