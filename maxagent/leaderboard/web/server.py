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
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from maxagent.errors import InputError, Outage
from maxagent.leaderboard.reviews import LONGEST_COMMENT, review
from maxagent.leaderboard.standings import leaderboard
from maxagent.leaderboard.web import rendering
from maxagent.leaderboard.web.access import LOOPBACK, Guard, Handler
from maxagent.leaderboard.web.digests import Query
from maxagent.leaderboard.web.pages import Pages
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, MigrationRun, Store

DEFAULT_PORT = 8642

_LARGEST_FORM = 12 * LONGEST_COMMENT + 1000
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
    """None if it is too large."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_FORM:
            return None
    return dict(parse_qsl(body.decode(errors="replace")))


def _problem(status: int, message: str, comment: str = "", title: str = "That did not work") -> Response:
    """It holds its style, which a browser without the token could not fetch. A `comment` is handed back."""
    body = rendering.render("problem", title=title, message=message, comment=comment)
    page = rendering.render("page", title=title, body=body, style=rendering.STYLE, pages={"is_served": True})
    return HTMLResponse(page, status)


async def _ask_for_link(request: Request) -> Response:
    form = await _form(request) or {}
    return _problem(403, _NEEDS_LINK, form.get("comment", ""), title="This needs the server's link")


def _complain(request: Request, error: Exception) -> Response:
    status = 503 if isinstance(error, Outage) else 404
    return _problem(status, str(error) if isinstance(error, InputError) else "There is no such page.")


class _Site:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def page(self, view: Callable[[Pages, Request], tuple[str, Any]]) -> Callable[[Request], Response]:
        def endpoint(request: Request) -> Response:
            with Store(self._folder, create=False) as store:
                pages, revision = Pages(store, is_served=True), store.revision()
                return HTMLResponse(pages.whole(*view(pages, request), revision=revision))

        return endpoint

    def revision(self, request: Request) -> Response:
        with Store(self._folder, create=False) as store:
            return PlainTextResponse(store.revision())

    def csv(self, request: Request) -> Response:
        board = leaderboard(request.path_params["name"], runs=self._folder)
        disposition = {"Content-Disposition": f'attachment; filename="{board.run}.csv"'}
        return Response(board.to_csv().encode("utf-8-sig"), headers=disposition, media_type="text/csv")

    async def review(self, request: Request) -> Response:
        if (form := await _form(request)) is None:
            return _problem(413, f"A comment may have {LONGEST_COMMENT:,} characters.")
        name, comment = request.path_params["name"], form.get("comment", "").replace("\r\n", "\n")
        try:
            reviews = await run_in_threadpool(review, name, form.get("decision"), comment, runs=self._folder)
        except InputError as error:
            return _problem(400, str(error), comment)
        return RedirectResponse(f"/candidates/{reviews.candidate}#review", 303)


def _run(pages: Pages, request: Request) -> tuple[str, Any]:
    run, given = pages.store.run(request.path_params["name"]), request.query_params
    return run.subject, pages.migration(run, given.get("file")) if isinstance(run, MigrationRun) else pages.run(
        run, Query.read(given)
    )


def _candidate(pages: Pages, request: Request) -> tuple[str, Any]:
    candidate = pages.store.candidate(request.path_params["name"])
    return candidate.id, pages.candidate(candidate, request.query_params.get("against", "").strip() or "parent")


def application(runs: str | Path, token: str) -> Starlette:
    site = _Site(Path(runs))
    routes = [
        Route("/", site.page(lambda pages, request: ("Runs", pages.index()))),
        Route("/revision", site.revision),
        Route("/runs/{name}", site.page(_run)),
        Route("/runs/{name}/standings.csv", site.csv),
        Route("/candidates/{name}", site.page(_candidate)),
        Route("/candidates/{name}/reviews", site.review, methods=["POST"]),
        Mount("/static", StaticFiles(directory=rendering.STATIC)),
    ]
    handlers: Any = {InputError: _complain, 404: _complain}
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
    """Without a `port`, the usual one if it is free, and else any."""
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
