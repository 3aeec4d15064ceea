"""Images and PDFs reach each provider as what they are."""

import pytest

from tests.support.request_parts import CLAUDE, PDF, PNG, after_a_call, media, ok, text
from tests.support.strict.vendors import MODELS

FOREIGN = ["openai-chat", "openai-responses", "compatible", "gemini", "vertex-gemini", "bedrock"]


@pytest.mark.parametrize("outbound", FOREIGN)
async def test_images_and_pdfs_arrive_in_a_turn_and_in_a_tool_result(gateway, vendors, outbound):
    both = [
        text("Look."),
        media("image", "image/png", PNG),
        media("document", "application/pdf", PDF),
    ]
    ok(await gateway.message(model=MODELS[outbound], messages=[{"role": "user", "content": both}]))
    in_result = ok(await gateway.message(model=MODELS[outbound], **after_a_call(both)))
    for seen in vendors.seen:
        assert seen.content.count(PNG.encode()) == seen.content.count(PDF.encode()) == 1
        assert not any(PNG in str(each) for each in texts_in(seen.body))
    moved = outbound in ("openai-chat", "compatible", "vertex-gemini")
    assert ("messages.content.tool_result" in in_result.changed) == moved


def texts_in(value):
    if isinstance(value, dict):
        yield from (
            v for k, v in value.items() if k in ("text", "content", "output") and isinstance(v, str)
        )
        value = list(value.values())
    for each in value if isinstance(value, list) else []:
        yield from texts_in(each)


async def test_openais_media_reach_claude(gateway, vendors):
    image, pdf = f"data:image/png;base64,{PNG}", f"data:application/pdf;base64,{PDF}"
    chat = [
        {"type": "image_url", "image_url": {"url": image}},
        {"type": "file", "file": {"file_data": pdf}},
    ]
    responses = [
        {"type": "input_image", "image_url": image},
        {"type": "input_file", "file_data": pdf},
    ]
    ok(await gateway.chat(model=CLAUDE, messages=[{"role": "user", "content": chat}]))
    ok(await gateway.respond(model=CLAUDE, input=[{"role": "user", "content": responses}]))
    expected = [media("image", "image/png", PNG), media("document", "application/pdf", PDF)]
    assert [seen.body["messages"][0]["content"] for seen in vendors.seen] == [expected] * 2
