"""The log as JSON."""

import json

import pytest

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
DEAD = {"kind": "openai", "base_url": "http://127.0.0.1:9/v1", "api_key": "x"}


async def test_every_line_is_json_and_a_calls_lines_have_its_ids(gateway, monkeypatch):
    monkeypatch.setenv("TALLYGATE_LOG_FORMAT", "JSON")
    await gateway.spawn(providers={"dead": DEAD}, retry={"times": 0})
    headers = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", "x-tallygate-feature": '"é"'}
    said = [{"role": "user", "content": "MARKER"}]
    answers = [await gateway.chat(headers, model=m, messages=said) for m in ("dead/m", "openai/m")]
    await gateway.stop()
    lines = [json.loads(line) for line in gateway.log.read_text().splitlines()]
    (warning, failed), (answered,) = (
        [line for line in lines if line.get("request_id") == each.headers["x-tallygate-request-id"]]
        for each in answers
    )
    assert (warning["level"], warning["trace_id"]) == ("warning", TRACE)
    assert (failed["status"], failed["error"]) == ("error", "provider_unreachable")
    assert (answered["feature"], answered["cost_usd"]) == ('"é"', "0.00003")
    assert sum("request_id" in line for line in lines) == 3
    assert "MARKER" not in gateway.log.read_text()


@pytest.mark.parametrize(("level", "lines"), [("", 0), ("debug", 1)])
async def test_text_has_a_line_for_each_attempt_only_when_asked(gateway, monkeypatch, level, lines):
    monkeypatch.setenv("TALLYGATE_LOG_LEVEL", level)
    await gateway.spawn()
    request_id = (await gateway.chat()).headers["x-tallygate-request-id"]
    assert gateway.log.read_text().count(request_id) == lines
