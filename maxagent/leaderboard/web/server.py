"""`maxagent leaderboard --serve` as a function. It listens on loopback, and `access.py` says whom it answers."""

import errno
import functools
import gc
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import uvicorn
from markupsafe import Markup
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from maxagent.errors import InputError, Outage
from maxagent.leaderboard.board import leaderboard
from maxagent.leaderboard.reviews import LONGEST_COMMENT, review
from maxagent.leaderboard.spreadsheet import encode_csv
from maxagent.leaderboard.web import rendering
from maxagent.leaderboard.web.access import LOOPBACK, Guard, Handler
from maxagent.leaderboard.web.pages import Pages
from maxagent.leaderboard.web.table import Query
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, MigrationRun, Store

DEFAULT_PORT = 8642

_LARGEST_FORM = 12 * LONGEST_COMMENT + 1000  # A character may take 12 bytes in a URL's encoding.
_NEEDS_LINK = (
    "Open the link that `maxagent leaderboard --serve` printed, with its token. Each start of the server has a new one."
)
_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'self' {rendering.policy_hash(rendering.STYLE)}; "
    "script-src 'self'; connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}


async def _guarded(guard: Guard, request: Request, answer: Handler) -> Response:
    response = await guard(request, answer)
    response.headers.update(_HEADERS)
    return response


async def _form(request: Request) -> dict[str, Any] | None:
    """The fields of a posted form, or None if it is too large."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LARGEST_FORM:
            return None
    return dict(parse_qsl(body.decode(errors="replace")))


def _problem(status: int, message: str, comment: str = "", title: str = "That did not work") -> Response:
    """An error page, which hands a `comment` back. It holds its style, which a browser without the token needs."""
    body = rendering.render("problem", title=title, message=message, comment=comment)
    page = rendering.render("page", title=title, body=body, style=rendering.STYLE, pages={"is_served": True})
    return HTMLResponse(page, status)


async def _ask_for_link(request: Request) -> Response:
    form = await _form(request) or {}
    return _problem(403, _NEEDS_LINK, form.get("comment", ""), title="This needs the server's link")


def _error_page(request: Request, error: Exception) -> Response:
    status = 503 if isinstance(error, Outage) else 404
    return _problem(status, str(error) if isinstance(error, InputError) else "There is no such page.")


class _Site:
    """The server's endpoints. Each request opens the store afresh, so it sees what a search has just written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def page(self, view: Callable[[Pages, Request], tuple[str, Markup]]) -> Callable[[Request], Response]:
        """The endpoint for a `view`, which gives a page's title and body."""

        def endpoint(request: Request) -> Response:
            with Store(self._folder, create=False) as store:
                revision = store.revision()  # It is read first, so that a write during the rendering counts as news.
                pages = Pages(store, is_served=True)
                title, body = view(pages, request)
                return HTMLResponse(pages.whole(title, body, revision=revision))

        return endpoint

    def revision(self, request: Request) -> Response:
        with Store(self._folder, create=False) as store:
            return PlainTextResponse(store.revision())

    def csv(self, request: Request) -> Response:
        board = leaderboard(request.path_params["name"], runs=self._folder)
        disposition = {"Content-Disposition": f'attachment; filename="{board.run}.csv"'}
        return Response(encode_csv(board.to_csv()), headers=disposition, media_type="text/csv")

    async def review(self, request: Request) -> Response:
        if (form := await _form(request)) is None:
            return _problem(413, f"A comment may have {LONGEST_COMMENT:,} characters.")
        name, comment = request.path_params["name"], form.get("comment", "").replace("\r\n", "\n")
        try:
            reviews = await run_in_threadpool(review, name, form.get("decision"), comment, runs=self._folder)
        except InputError as error:
            return _problem(400, str(error), comment)
        return RedirectResponse(f"/candidates/{reviews.candidate}#review", 303)


def _index_page(pages: Pages, request: Request) -> tuple[str, Markup]:
    return "Runs", pages.index()


def _run_page(pages: Pages, request: Request) -> tuple[str, Markup]:
    run = pages.store.run(request.path_params["name"])
    if isinstance(run, MigrationRun):
        return run.subject, pages.migration(run, request.query_params.get("file"))
    return run.subject, pages.run(run, Query.read(request.query_params))


def _candidate_page(pages: Pages, request: Request) -> tuple[str, Markup]:
    candidate = pages.store.candidate(request.path_params["name"])
    against = request.query_params.get("against", "").strip() or "parent"
    return candidate.id, pages.candidate(candidate, against)


def application(runs: str | Path, token: str) -> Starlette:
    """The web application over the store in `runs`, which answers only those who hold `token`."""
    site = _Site(Path(runs))
    routes = [
        Route("/", site.page(_index_page)),
        Route("/revision", site.revision),
        Route("/runs/{name}", site.page(_run_page)),
        Route("/runs/{name}/standings.csv", site.csv),
        Route("/candidates/{name}", site.page(_candidate_page)),
        Route("/candidates/{name}/reviews", site.review, methods=["POST"]),
        Mount("/static", StaticFiles(directory=rendering.STATIC)),
    ]
    handlers: Any = {InputError: _error_page, 404: _error_page}
    guard = Middleware(BaseHTTPMiddleware, functools.partial(_guarded, Guard(token, _ask_for_link)))
    return Starlette(routes=routes, middleware=[guard], exception_handlers=handlers)


def serve_leaderboard(
    run: str | None = None,
    *,
    port: int | None = None,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> None:
    """Serve until interrupted. The first update's message is the link to `run`'s page, or to the list of runs.

    The link holds a token, without which the server answers nobody.
    """
    with Store(runs, create=False) as store:
        path = f"/runs/{store.run(run).id}" if run is not None else "/"
    token = secrets.token_hex(24)
    with _listening(port) as listener:
        rendering.warm_up()
        gc.freeze()  # A page's thousands of rows set off full collections, which would walk every import each time.
        on_progress(Update(f"http://{LOOPBACK}:{listener.getsockname()[1]}{path}?token={token}", notable=True))
        config = uvicorn.Config(
            application(runs, token), log_level="warning", access_log=False, lifespan="off", timeout_graceful_shutdown=2
        )
        uvicorn.Server(config).run([listener])


def _listening(port: int | None) -> socket.socket:
    """A socket on loopback. Without a `port`, it has the usual one if that is free, and else any."""
    try:
        listener = socket.create_server((LOOPBACK, DEFAULT_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None and getattr(error, "errno", None) == errno.EADDRINUSE:
            return _listening(0)
        raise InputError(
            f"Cannot listen on port {port or DEFAULT_PORT} ({error}). Choose another with --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
