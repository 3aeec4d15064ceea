"""The bounds on a prompt's tokens, against real tokenizers."""

import base64
import json
import random
from pathlib import Path

import pytest
import tiktoken
from tokenizers import Tokenizer

from gateway.catalog.counting import TokenCounter
from gateway.catalog.models import Catalog
from gateway.catalog.price_list import PriceList
from gateway.catalog.prompt import Prompt, RequestFeatures
from gateway.config.loader import Target, load_config

ROOT = Path(__file__).parents[3]
TEXTS = {
    "prose": (ROOT / "LICENSE").read_text(),
    "code": (ROOT / "gateway/catalog/counting.py").read_text(),
    "json": json.dumps([{"id": n * 7919, "ok": n % 2 == 0, "tags": ["a"]} for n in range(300)]),
    "base64": base64.b64encode(random.Random(0).randbytes(6000)).decode(),
    "german": "Die Geschwindigkeitsbegrenzung gilt auch für größere Fahrzeuge. " * 100,
    "russian": "Сегодня хорошая погода, и мы пойдём гулять в большой парк. " * 100,
    "chinese": "今天的天气很好。我们一起去公园散步吧。" * 100,
    "rules": ("=" * 80 + "\n\n\n" + " " * 40) * 100,
    "one long word": "a" * 50_000,
}


@pytest.fixture
def count():
    config = load_config(None)
    counter = TokenCounter(config.allowances)
    model = Catalog(config, PriceList()).model(Target("gpu", "unknown"))

    async def count(text, reported=None):
        features = RequestFeatures(len(text.encode()))
        size = counter.counting(lambda: Prompt([text]), features, model)()
        if reported:
            counter.learn(features, model, size, reported)
        return size

    return count


@pytest.mark.parametrize("kind", TEXTS)
async def test_the_estimate_brackets_real_counts(count, vocabularies, model_folder, kind):
    text = TEXTS[kind]
    size = await count(text)
    openai = [len(tiktoken.get_encoding(n).encode(text)) for n in ("o200k_base", "cl100k_base")]
    small = Tokenizer.from_file(model_folder / "tokenizer.json").compile().encode(text)
    assert size.least <= min(*openai, len(small.ids))
    assert max(openai) <= size.most <= len(text.encode())


async def test_an_estimate_rises_at_once_to_what_was_reported_and_falls_slowly(count):
    first = await count(TEXTS["prose"])
    await count(TEXTS["prose"], reported=2 * first.counted)
    raised = await count(TEXTS["prose"], reported=first.counted)
    lowered = await count(TEXTS["prose"])
    assert raised.likely == 2 * first.counted
    assert 1.8 * first.counted < lowered.likely < raised.likely


async def test_text_that_is_overestimated_never_lowers_a_hold(count):
    first = await count(TEXTS["prose"])
    for _ in range(50):
        await count(TEXTS["chinese"], reported=500)
    after = await count(TEXTS["prose"])
    assert (after.likely < first.likely, after.most) == (True, first.most)
