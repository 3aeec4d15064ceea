"""The HTTP routes. Whatever goes wrong in one reaches the client as an error in its dialect."""

import logging
import traceback
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.batches import batch_routes, file_routes
from gateway.console.app import ConsoleApp
from gateway.dialects.anthropic.dialect import MESSAGES
from gateway.dialects.base import Dialect
from gateway.dialects.openai.chat.dialect import CHAT
from gateway.dialects.openai.embeddings import EMBEDDINGS
from gateway.dialects.openai.responses.dialect import RESPONSES
from gateway.errors import CallError, shutting_down
from gateway.proxy.downstream import Downstream, new_request_id
from gateway.proxy.pipeline import answer
from gateway.proxy.services import Route, Services
from gateway.server.connections import stop_inflating
from gateway.server.estimate import estimate
from gateway.server.gauges import parts_of
from gateway.server.metrics import Publisher
from gateway.server.model_list import list_models, show_model
from gateway.server.outcomes import post_outcome
from gateway.server.reloading import Reloader
from gateway.server.stored_routes import serve_stored
from gateway.server.token_count import count_tokens
from gateway.server.usage import show_usage
from gateway.telemetry.sources import Arrival, current_arrival
from gateway.text import as_label, suggest

log = logging.getLogger(__name__)


def make_app(reloader: Reloader, console: ConsoleApp, publisher: Publisher) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return _status({"status": "ok"}, 200)

    async def readyz(_: web.Request) -> web.Response:
        return _readiness(reloader)

    def add(method: str, path: str, route: Route, dialect: Dialect | None = None) -> None:
        name = path.replace(":.+", "") if path.startswith("/v1/") else None
        app.router.add_route(method, path, _handler(reloader, name, route, dialect))

    app = web.Application(client_max_size=reloader.services.config.limits.body)
    app.on_response_prepare.append(stop_inflating)
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    add("GET", "/metrics", publisher.scrape)
    for served in SERVED:
        add(*served)
    console.mount(app)
    add("*", "/{path:(?s:.*)}", _no_route)
    return app


def _handler(
    reloader: Reloader, name: str | None, route: Route, dialect: Dialect | None
) -> Handler:
    """A route with no `name` is left out of metrics and traces."""

    async def handle(http: web.Request) -> web.StreamResponse:
        downstream = Downstream(
            http, dialect or (MESSAGES if "anthropic-version" in http.headers else CHAT)
        )
        services, calls = reloader.services, reloader.services.calls
        arrival = Arrival(downstream.request_id, http.method, name or "", http.headers)
        current_arrival.set(arrival)
        try:
            if calls.draining or not await calls.run(
                _guarded(services, route, http, downstream), downstream
            ):
                await downstream.fail(shutting_down())
        finally:
            if name:
                status = _HUNG_UP if downstream.response is None else downstream.response.status
                services.recorder.request(arrival, status, downstream.error)
        return downstream.response or web.Response()  # No response: the client has gone.

    return handle


async def _guarded(
    services: Services, route: Route, http: web.Request, downstream: Downstream
) -> None:
    try:
        await route(services, http, downstream)
    except CallError as error:
        error.forget_frames()
        await downstream.fail(error)
    except ConnectionError:
        downstream.gone = True  # It hung up while it was sending.
    except Exception as error:
        # The exception's own words are left out, since they may quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("%s failed with %s in:\n%s", downstream.request_id, type(error).__name__, frames)
        message = f"The gateway failed. Its log has more under {downstream.request_id}."
        await downstream.fail(CallError(500, "internal_error", message))
    finally:
        if downstream.memory:
            downstream.memory.release()


def _model_call(dialect: Dialect) -> tuple[str, Route, Dialect]:
    return (
        "POST",
        lambda services, http, downstream: answer(services, dialect, http, downstream),
        dialect,
    )


async def _no_route(_: Services, http: web.Request, downstream: Downstream) -> None:
    if known := _ROUTES.get(http.path):
        message = f"{http.path} takes {known[0]}, not {http.method}."
        raise CallError(405, "method_not_allowed", message, headers={"allow": known[0]})
    path = as_label(http.path)
    bases = " The base URL ends in /v1 for OpenAI's SDKs, and does not for Anthropic's."
    raise CallError(404, "route_not_found", f"There is no {path}.{suggest(path, _ROUTES)}{bases}")


def _readiness(reloader: Reloader) -> web.Response:
    """A store that is down is down for every replica, and some calls do not need it.

    So it makes a gateway `degraded`, and does not take them all out of service together.
    """
    services, parts = reloader.services, parts_of(reloader)
    accounting = services.accounting
    status, code = "ready" if set(parts.values()) == {"ok"} else "degraded", 200
    if services.calls.draining or accounting.journal.failing:
        status, code = "draining" if services.calls.draining else "not ready", 503
    policy = services.config.policies.policy.version or "none"
    return _status({"status": status, **parts, "policy": policy}, code)


def _status(state: dict[str, str], status: int) -> web.Response:
    headers = {"x-tallygate-request-id": new_request_id()}
    return web.json_response(state, status=status, headers=headers)


_HUNG_UP = 499
_ABOUT_A_RESPONSE = [("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/input_items")]
_ROUTES: dict[str, tuple[str, Route, Dialect | None]] = {
    "/v1/chat/completions": _model_call(CHAT),
    "/v1/embeddings": _model_call(EMBEDDINGS),
    "/v1/messages": _model_call(MESSAGES),
    "/v1/messages/count_tokens": ("POST", partial(count_tokens, MESSAGES), MESSAGES),
    "/v1/responses": _model_call(RESPONSES),
    "/v1/responses/input_tokens": ("POST", partial(count_tokens, RESPONSES), RESPONSES),
    "/v1/estimate": ("POST", estimate, None),
    "/v1/models": ("GET", list_models, None),
    "/v1/usage": ("GET", show_usage, None),
}
SERVED: list[tuple[str, str, Route, Dialect | None]] = [
    *((method, path, route, dialect) for path, (method, route, dialect) in _ROUTES.items()),
    *((method, "/v1/models/{name:.+}", show_model, None) for method in ("GET", "HEAD")),
    *(
        (method, f"/v1/responses/{{id}}{action}", partial(serve_stored, action), RESPONSES)
        for method, action in _ABOUT_A_RESPONSE
    ),
    *file_routes.ROUTES,
    *batch_routes.ROUTES,
    ("POST", "/v1/runs/{id:.+}/outcome", post_outcome, None),
]
"""Every route that takes a team's key. A test tries each with another team's ids."""
