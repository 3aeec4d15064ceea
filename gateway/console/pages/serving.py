"""Serves the console. Any route that is not named as public needs a session and a role."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from importlib.resources import files

from aiohttp import web

from gateway.console.api import books
from gateway.console.app import ConsoleApp
from gateway.console.context import RequestContext
from gateway.console.failures import as_call_error
from gateway.console.pages import sessions, sign_in
from gateway.console.pages.actions import ACTIONS, Action
from gateway.console.pages.rendering import HEADERS, address, read_form, redirect, render
from gateway.console.pages.views import PAGES, Page, ask
from gateway.console.routing import Routes
from gateway.errors import CallError, invalid_request

Public = Callable[[ConsoleApp, web.Request], Awaitable[web.Response]]
Private = Callable[[RequestContext, web.Request, Mapping[str, str]], Awaitable[web.StreamResponse]]

_MAY_BE_EMPTY = ("feature", "provider", "model", "user", "run")


async def handle(console: ConsoleApp, http: web.Request) -> web.StreamResponse:
    ctx, path = None, http.path.removeprefix("/console")
    try:
        if public := PUBLIC.get((http.method, path)):
            return await public(console, http)
        if (principal := await sessions.signed_in(console, http)) is None:
            onward = http.raw_path if http.method == "GET" and http.raw_path != "/console" else None
            return redirect(address("/sign-in", next=onward))
        ctx = RequestContext(console, principal, "console")
        serve, in_path = PRIVATE.find(http.method, path)
        # An empty field of a form is no filter. In a link, it selects the calls with no value.
        query = {
            name: value for name, value in http.query.items() if value or name in _MAY_BE_EMPTY
        }
        return await serve(ctx, http, query | in_path)
    except Exception as error:
        context = _frame(ctx, http, path, {}) if ctx else {}
        return await render(console, "error", context, as_call_error(error))


def _frame(
    ctx: RequestContext, http: web.Request, here: str, query: Mapping[str, str]
) -> dict[str, object]:
    done = ACTIONS.get(query.get("done", ""))
    return {
        "ctx": ctx,
        "here": here,
        "token": sessions.form_token(http.cookies[sessions.SESSION]),
        "query": {name: value for name, value in query.items() if name not in ("done", "cursor")},
        "notice": done.done if done else "",
        "open_to_me": [path for path, page in PAGES.items() if ctx.principal.role in page.roles],
        "is_admin": ctx.principal.role == "admin",
        "form": {},
        "failed": "",
        "result": None,
    }


async def _show(
    page: Page,
    ctx: RequestContext,
    http: web.Request,
    query: Mapping[str, str],
    failure: CallError | None = None,
    **more: object,
) -> web.Response:
    ctx.principal.require(page.roles)
    context = _frame(ctx, http, page.path, query) | await page.view(ctx, query) | more
    return await render(ctx.console, page.template, context, failure)


async def _act(
    path: str, action: Action, ctx: RequestContext, http: web.Request, _: Mapping[str, str]
) -> web.Response:
    """A mistake brings the page back with what was typed."""
    ctx.principal.require(action.endpoint.roles)
    sent = await read_form(http, action.endpoint.takes_a_file)
    sessions.check_form(http, http.cookies[sessions.SESSION], sent.pop("token", None))
    form = {name: v.strip() for name, v in sent.items() if isinstance(v, str) and v.strip()}
    where = {name: form[name] for name in ("month",) if name in form}
    try:
        if action.endpoint.takes_a_file:
            if not isinstance(upload := sent.get("file"), bytes) or not upload:
                raise invalid_request("The file is missing or empty. Choose the provider's export.")
            ctx.upload = upload
        result = await ask(action.endpoint, ctx, action.prepare(form))
    except Exception as error:
        return await _show(
            action.page, ctx, http, where, as_call_error(error), form=form, failed=path
        )
    if action.done:
        return redirect(address(action.page.path, where, done=path))
    return await _show(action.page, ctx, http, where, result=result)


async def _export(
    ctx: RequestContext, http: web.Request, query: Mapping[str, str]
) -> web.StreamResponse:
    return await (await ask(books.get_export, ctx, query)).send(http, HEADERS)


def _file(name: str, media_type: str) -> Public:
    content = (files("gateway.console") / "static" / name).read_bytes()

    async def serve(console: ConsoleApp, http: web.Request) -> web.Response:
        headers = HEADERS | {"cache-control": "max-age=300"}
        return web.Response(body=content, content_type=media_type, headers=headers)

    return serve


PUBLIC: dict[tuple[str, str], Public] = {
    ("GET", "/sign-in"): sign_in.show_form,
    ("POST", "/sign-in"): sign_in.with_a_key,
    ("POST", "/sign-out"): sign_in.sign_out,
    ("GET", "/oidc"): sign_in.go_to_provider,
    ("GET", "/oidc/callback"): sign_in.return_from_provider,
    ("GET", "/console.css"): _file("console.css", "text/css"),
    ("GET", "/icon.svg"): _file("icon.svg", "image/svg+xml"),
}
PRIVATE: Routes[Private] = Routes()
PRIVATE.add("GET", "/export", _export)
for _path, _page in PAGES.items():
    PRIVATE.add("GET", _path, partial(_show, _page))
for _path, _action in ACTIONS.items():
    PRIVATE.add("POST", _path, partial(_act, _path, _action))
