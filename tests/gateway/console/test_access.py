"""Who may do what, how they sign in, and what is recorded of it."""

import asyncio
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import pytest

from gateway.access.keys import revoke_key
from gateway.access.teams import create_team
from gateway.console.api.serving import ROUTER
from gateway.console.pages.serving import PRIVATE, PUBLIC
from gateway.storage.tables import console_sessions
from tests.support.books import EARLIER, LATER, at, call, days_of
from tests.support.harness import until
from tests.support.rows import store

ALL, FINANCE, ADMIN = {"viewer", "finance", "admin"}, {"finance", "admin"}, {"admin"}
API = {
    **{
        f"GET /{name}": ALL
        for name in (
            "spend",
            "overview",
            "breakdown",
            "runs",
            "variance",
            "savings",
            "levers",
            "calls",
            "calls/{request_id}",
            "export",
            "statements/{month}",
            "me",
            "teams",
            "keys",
            "budgets",
            "grants",
            "openapi.json",
        )
    },
    **dict.fromkeys(("GET /audit", "POST /reconcile"), FINANCE),
    **{
        f"POST /{name}": ADMIN
        for name in (
            "teams",
            "cost-centres",
            "keys",
            "budgets",
            "budgets/{id}",
            "grants",
            "statements/{month}/close",
        )
    },
    **dict.fromkeys(("DELETE /keys/{id}", "DELETE /budgets/{id}", "DELETE /grants"), ADMIN),
}
CONSOLE = {
    **{
        f"GET {path}": ALL
        for path in (
            "",
            "/explore",
            "/calls/{request_id}",
            "/why",
            "/savings",
            "/statement",
            "/export",
            "/budgets",
            "/teams",
            "/keys",
        )
    },
    **dict.fromkeys(("GET /audit", "GET /reconcile", "POST /reconcile"), FINANCE),
    **{
        f"POST /{path}": ADMIN
        for path in (
            "budgets/new",
            "budgets/change",
            "budgets/remove",
            "teams/new",
            "teams/cost-centre",
            "keys/new",
            "keys/revoke",
            "statement/close",
        )
    },
}


def filled(route):
    return route.format(id="none", request_id="none", month=EARLIER)


def routes_of(router, prefix):
    return {f"{r.method} {r.resource.canonical.removeprefix(prefix)}" for r in router.routes()}


async def test_a_wrong_route_is_explained_only_after_authentication(gateway, keys, visitor):
    admin = keys["admin"]
    assert (await gateway.admin("GET /calls/none/", admin)).error == (404, "not_found")
    assert (await gateway.admin("GET /teams/?limit=1", admin)).status == 200
    assert (await gateway.admin("GET /nothing", admin)).error == (404, "route_not_found")
    refused = await gateway.admin("DELETE /teams", admin)
    assert (refused.error, refused.headers["allow"]) == ((405, "method_not_allowed"), "GET, POST")
    assert refused.message == "This takes GET, POST."
    assert (await gateway.admin("DELETE /teams", "")).status == 401

    person, stranger = await visitor(admin), await visitor(None)
    for path, status in {"/": 200, "/teams/": 200, "/nothing": 404, "/keys/new": 405}.items():
        assert (await person.visit(path, follow=False)).status == status
        assert (await stranger.visit(path, follow=False)).status == 303


async def test_every_route_of_the_api_with_every_role(gateway, keys):
    assert routes_of(ROUTER, "/admin/v1") == set(API)
    for route, roles in API.items():
        for role, key in keys.items():
            status = (await gateway.admin(filled(route), key)).status
            assert status in ((200, 400, 404) if role in roles else (403,)), (route, role)
    strangers = [gateway.admin(filled(route), key) for route in API for key in ("", "tg-' OR ''='")]
    assert {answer.status for answer in await asyncio.gather(*strangers)} == {401}
    assert (await gateway.admin("GET /nothing", "")).status == 401
    for role in ALL:
        answer = await gateway.post(
            "/v1/runs/r/outcome", {"outcome": "resolved"}, {"authorization": f"Bearer {keys[role]}"}
        )
        assert answer.error == (403, "role_denied")


async def test_every_route_of_the_console_with_every_role(keys, visitor):
    assert routes_of(PRIVATE, "/console") == set(CONSOLE)
    assert {route.split()[1] for route in routes_of(PUBLIC, "/console")} == {
        "/sign-in",
        "/sign-out",
        "/oidc",
        "/oidc/callback",
        "/console.css",
        "/icon.svg",
    }
    for role, key in (keys | {"nobody": None}).items():
        person = await visitor(key)
        for route, roles in CONSOLE.items():
            method, _, path = filled(route).partition(" ")
            page = await (person.submit if method == "POST" else person.visit)(path, follow=False)
            if role not in ALL:
                assert page.headers["location"].startswith("/console/sign-in"), (route, role)
            elif role not in roles:
                assert page.error == (403, "role_denied"), (route, role)
            else:
                assert page.status == (400 if method == "POST" else 404 if "none" in path else 200)
            assert "default-src 'none'" in page.headers["content-security-policy"]


async def test_a_viewer_sees_nothing_of_another_team(gateway, keys, visitor):
    await gateway.change(create_team, "covert")
    await gateway.new_key("covert", label="covert-key")
    await gateway.budget(team="covert", usd="777")
    await gateway.budget(team="", usd="888")
    theirs = call(
        at(LATER, 2), rate=555, team="covert", feature="covert", run="covert", status="error"
    )
    await store(gateway.database, [theirs, call(at(LATER, 2), rate=2)])
    person, seen = await visitor(keys["viewer"]), []
    periods = [
        f"{name}?{days_of(LATER)}"
        for name in ("overview", "variance", "savings", "calls", "runs", "export")
    ]
    periods += [
        f"{name}?{days_of(LATER)}&by={by}"
        for name in ("spend", "breakdown")
        for by in ("team", "run")
    ]
    periods += [f"export?{days_of(LATER)}&format={form}" for form in ("jsonl", "focus")]
    for path in (*periods, f"statements/{LATER}?", "teams?", "keys?", "budgets?"):
        seen.append(answer := await gateway.admin(f"GET /{path}", keys["viewer"]))
        assert answer.status == 200
        asked = await gateway.admin(f"GET /{path}&team=Covert", keys["viewer"])
        assert asked.status == (400 if path == "teams?" else 403), path
    for path in ("", "/explore", "/why", "/savings", "/statement", "/budgets", "/teams", "/keys"):
        seen.append(await person.visit(f"{path}?{days_of(LATER)}&month={LATER}"))
    everything = b" ".join(each.content for each in seen).lower()
    assert b"$2.00" in everything
    assert not any(secret in everything for secret in (b"covert", b'"55', b"$55", b'"888', b"$888"))
    assert (await gateway.admin(f"GET /calls/{theirs.request_id}", keys["viewer"])).status == 404
    assert (await gateway.admin(f"GET /calls/{theirs.request_id}", keys["finance"])).status == 200


async def test_a_form_needs_its_token_and_a_cookie_opens_no_api(gateway, keys, visitor):
    admin, other = await visitor(keys["admin"]), await visitor(keys["admin"])
    elsewhere = {"sec-fetch-site": "cross-site"}
    for attempt in ({"token": ""}, {"token": other.token}, {"headers": elsewhere}):
        assert (await admin.submit("/teams/new", name="x", **attempt)).error == (
            403,
            "form_refused",
        )
    assert (await (await visitor()).submit("/sign-in", token="", key=keys["admin"])).status == 403
    [cookie] = (f"{c.key}={c.value}" for c in admin.http.cookie_jar if "session" in c.key)
    assert (
        await gateway.get("/admin/v1/teams", {"authorization": None, "cookie": cookie})
    ).status == 401
    assert "The team is created" in (await admin.submit("/teams/new", name="x")).text


async def test_a_session_is_a_guarded_cookie_that_ends_with_its_key(gateway, keys, visitor):
    person = await visitor()
    assert (await person.visit("/why?team=support")).url.endswith(
        "next=/console/why?team%3Dsupport"
    )
    for onward, expected in [
        ("/console/why?team=support",) * 2,
        ("//example.com/console", "/console"),
    ]:
        entered = await person.submit(
            "/sign-in", False, {"x-forwarded-proto": "https"}, key=keys["finance"], next=onward
        )
        assert entered.headers["location"] == expected
        assert all(
            word in entered.headers["set-cookie"] for word in ("HttpOnly", "Secure", "SameSite=Lax")
        )

    async def is_in(person):
        return "Sign out" in (await person.visit("")).text

    left, revoked, lapsed = [await visitor(keys[role]) for role in ("admin", "finance", "viewer")]
    assert all([await is_in(each) for each in (left, revoked, lapsed)])
    kept = {cookie.key: cookie.value for cookie in left.http.cookie_jar}
    await left.submit("/sign-out")
    left.http.cookie_jar.update_cookies(kept)
    await gateway.change(revoke_key, "finance-key")
    assert [await is_in(each) for each in (left, revoked, lapsed)] == [False, False, True]
    past = console_sessions.update().values(expires_at=datetime.now(UTC))
    await gateway.change(lambda connection: connection.execute(past))
    assert not await is_in(lapsed)
    assert "This key is revoked" in (await lapsed.sign_in(keys["finance"])).text


async def test_changes_are_audited_wherever_they_are_made(
    either_database, gateway, keys, visitor, tallygate
):
    budget = {"team": "Sales", "usd": 12.5, "period": "month"}
    tallygate("team", "create", "sales")
    made = (await gateway.admin("POST /keys", keys["admin"], {"team": "sales", "name": "bot"})).json
    budget_id = (await gateway.admin("POST /budgets", keys["admin"], budget)).json["id"]
    admin = await visitor(keys["admin"])
    await admin.submit("/budgets/change", id=budget_id, limit="$1,000")
    mistaken = await admin.submit("/budgets/change", id=budget_id, limit="lots")
    assert mistaken.status == 400 and b'value="lots"' in mistaken.content
    await admin.submit("/teams/cost-centre", team="sales", code="4100")
    await admin.submit("/keys/revoke", id=made["id"])
    await gateway.admin(f"DELETE /budgets/{budget_id}", keys["admin"])

    newest = (await gateway.admin("GET /audit?limit=4", keys["finance"])).json
    older = await gateway.admin(
        f"GET /audit?limit=3&cursor={newest['next_cursor']}", keys["finance"]
    )
    entries = [*newest["data"], *older.json["data"]][::-1]
    assert [(entry["via"], entry["action"]) for entry in entries] == [
        *[("cli", "team.create"), ("api", "key.create"), ("api", "budget.set")],
        *[("console", "budget.set"), ("console", "cost_centre.set"), ("console", "key.revoke")],
        ("api", "budget.remove"),
    ]
    assert entries[3]["details"] == {"was": "$12.5"} and "$1000 a month" in entries[3]["subject"]
    assert "@" in entries[0]["actor"] and entries[1]["actor"].startswith("admin-key (key_")
    assert made["key"] not in str(entries)


async def test_bad_parameters_are_named(either_database, gateway, keys):
    mistakes = {
        "GET /spend?teem=x": "teem",
        "GET /spend?from=1/2/2026": "YYYY-MM-DD",
        "GET /spend?from=2026-02-02&to=2026-01-01": "Swap",
        "GET /spend?by=colour": "colour",
        "GET /spend?cursor=%ff": "cursor",
        "GET /calls?user=%00": "one line",
        "GET /spend?team=suport": "Did you mean 'support'",
        "GET /calls?status=fine": "ok, refused",
        "GET /calls?limit=0": "limit",
        "GET /statements/soon": "YYYY-MM",
        "POST /budgets": "period",
        f"POST /statements/{LATER.plus(2)}/close": "an hour after",
    }
    for route, words in mistakes.items():
        answer = await gateway.admin(route, keys["admin"])
        assert answer.status == 400 and words in answer.message, route
    for name in ("overview", "variance", "savings"):
        assert (
            await gateway.admin(f"GET /{name}?from=0001-01-01&to=9999-12-31", keys["admin"])
        ).status == 200
    forgetful = await gateway.admin("POST /budgets", keys["admin"], {"usd": "1", "period": "day"})
    assert "Say whose" in forgetful.message


@pytest.fixture
async def identity_provider(gateway):
    """It needs the gateway's address, so the gateway is given the provider's by a reload."""
    library = Path(sys.prefix, "identity/node_modules/oidc-provider/lib/index.js")
    if not library.exists():
        pytest.skip("The identity provider is missing. `make test` installs it, with npm.")
    await gateway.start()
    script, secret = (
        Path(__file__).parents[2] / "support/identity_provider.mjs",
        "a client's secret",
    )
    command = "node", script, library, secret, f"{gateway.url}/console/oidc/callback"
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    try:
        while not (line := (await process.stdout.readline()).decode()).startswith("Issuer"):
            assert line, "The identity provider did not start."
        groups = {"ops": "admin", "fin": "Finance", "desk": {"role": "viewer", "teams": "Support"}}
        oidc = {
            "issuer": line.split()[1],
            "client_id": "tallygate",
            "client_secret": secret,
            "groups": groups,
        }
        await gateway.prepare(console={"url": gateway.url, "oidc": oidc})
        yield oidc
    finally:
        process.terminate()
        await process.wait()


async def test_signing_in_at_an_identity_provider(gateway, identity_provider, visitor):
    async def offers_it(expected=True):
        return ("single sign-on" in (await (await visitor()).visit("/sign-in")).text) == expected

    async def up_to_the_return(person, login):
        page = await person.visit(f"/oidc?next={quote('/console/teams')}")
        answers = {"prompt": "login", "login": login, "password": "any"}
        page = await person.visit(page.url, "POST", data=answers)
        page = await person.visit(page.url, "POST", False, data={"prompt": "consent"})
        return (await person.visit(page.headers["location"], follow=False)).headers["location"]

    await until(offers_it)
    people = {}
    for login, role in {"a+fin+ops": "admin", "b+fin": "finance", "c+desk+other": "viewer"}.items():
        person = people[role] = await visitor()
        page = await person.visit(await up_to_the_return(person, login))
        assert page.url.endswith("/console/teams") and f"{login[0]}@example.com {role}" in page.text
    assert (await people["viewer"].visit("?team=sales")).status == 403
    await people["admin"].submit("/teams/new", name="sales")
    assert "a@example.com console team.create" in (await people["finance"].visit("/audit")).text

    outsider, victim = await visitor(), await visitor()
    way_back = await up_to_the_return(outsider, "d+other")
    await victim.visit("/oidc")
    assert (await victim.visit(way_back)).error == (403, "form_refused")
    assert (await outsider.visit(way_back)).error == (403, "role_denied")

    await gateway.prepare(console={"oidc": None})
    await until(lambda: offers_it(False))
    assert "Sign out" not in (await people["admin"].visit("")).text
