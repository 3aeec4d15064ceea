"""Agents can use a budget to its end. `make bench-budgets` prints how far they got.

The provider keeps its own bill, at Anthropic's rates. It counts a token for every 3.6 characters
and a screenshot by its area, and reads from its cache whatever an agent's last turn sent.
"""

import asyncio
import random
from decimal import Decimal
from statistics import median

import pytest

from tests.lint_corpus.prose import __file__ as prose_file
from tests.support import fake_provider as fake
from tests.support.harness import total_cost
from tests.support.media import picture_block, png

SONNET, OPUS = ("claude-sonnet-4-6", 3), ("claude-opus-4-8", 5)
SCREENSHOT, SCREENSHOT_TOKENS = picture_block(png(1280, 800, padding=20_000)), 1_366
ANSWER_TOKENS = 300
with open(prose_file) as source:
    WORDS = source.read().split()


def tokens_in(blocks):
    return sum(round(len(b["text"]) / 3.6) if "text" in b else SCREENSHOT_TOKENS for b in blocks)


class Provider:
    def __init__(self, input_rate):
        self.bill, self._rate, self._cached = Decimal(0), input_rate, {}

    async def answer(self, request, seen):
        body = seen.body
        seen.content = b""  # All the turns together are hundreds of megabytes.
        agent = body["metadata"]["user_id"]
        whole = tokens_in(block for message in body["messages"] for block in message["content"])
        read = self._cached.get(agent, 0) * (self._cached.get(agent, 0) < whole)
        self._cached[agent], output = whole, min(ANSWER_TOKENS, body["max_tokens"])
        weighted = read * Decimal("0.1") + (whole - read) * Decimal("1.25") + output * 5
        self.bill += weighted * self._rate / 10**6
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": whole - read}
        usage |= {"input_tokens": 0, "output_tokens": output, "inference_geo": "global"}
        start, *rest = fake.message_events(["Done."], usage)
        return await fake.stream(request, [start, 0.05, *rest])


def text(chance, tokens):
    words = " ".join(chance.choices(WORDS, k=tokens))
    return {"type": "text", "text": words[: round(tokens * 3.6)]}


async def agent(gateway, name, model, opening, turn, compacts_at):
    """It works until it is refused. A history that has grown too long starts anew."""
    chance, messages = random.Random(name), []
    while True:
        if not 0 < tokens_in(b for each in messages for b in each["content"]) < compacts_at:
            messages = [{"role": "user", "content": opening(chance)}]
        answer = await gateway.message(
            model=model,
            messages=messages,
            max_tokens=64_000,
            stream=True,
            cache_control={"type": "ephemeral"},
            metadata={"user_id": name},
        )
        if answer.status != 200 or b"event: error" in answer.content:
            return answer
        messages.append({"role": "assistant", "content": [text(chance, ANSWER_TOKENS)]})
        messages.append({"role": "user", "content": turn(chance)})


def with_screenshots(count):
    return lambda chance: [text(chance, 10_000), *[SCREENSHOT] * count]


def looking(chance):
    return [text(chance, 300), SCREENSHOT]


def coding(tokens):
    return lambda chance: [text(chance, tokens)]


@pytest.mark.parametrize(
    ("count", "budget", "share", "model", "opening", "turn"),
    [
        (4, 10, "0.95", SONNET, with_screenshots(10), looking),
        (20, 20, "0.90", OPUS, coding(50_000), coding(2_000)),
        (1, 5, "0.80", OPUS, with_screenshots(30), looking),
    ],
    ids=["4 agents with screenshots", "20 coding agents", "30 screenshots"],
)
async def test_agents_see_no_refusal_until_the_budget_is_nearly_spent(
    gateway, provider, count, budget, share, model, opening, turn
):
    provider.answer = (biller := Provider(model[1])).answer
    await gateway.start()
    await gateway.budget(usd=str(budget))
    spent_at_refusal = []

    async def work(number):
        refusal = await agent(gateway, f"agent-{number}", model[0], opening, turn, 120_000)
        spent_at_refusal.append(biller.bill / budget)
        assert b"budget_exceeded" in refusal.content

    await asyncio.gather(*map(work, range(count)))
    rows = [row for row in await gateway.rows(len(provider.seen) + count) if row["held_usd"]]
    output_held = [Decimal(row["max_tokens"] * 5 * model[1]) / 10**6 for row in rows]
    tokens_held = [
        (Decimal(row["held_usd"]) - usd)
        * 10**6
        / (model[1] * Decimal("1.25"))
        / row["input_tokens"]
        for row, usd in zip(rows, output_held, strict=True)
    ]
    print(
        f"\n{count} under ${budget}: {len(rows)} turns of up to "
        f"{max(row['input_tokens'] for row in rows):,} tokens. First refusal at "
        f"{min(spent_at_refusal):.1%}, and {biller.bill / budget:.1%} spent in the end. "
        f"Medians: input held / billed {median(tokens_held):.2f}, hold / cost "
        f"{median(Decimal(row['held_usd']) / Decimal(row['cost_usd']) for row in rows):.0f}."
    )
    assert min(spent_at_refusal) >= Decimal(share)
    assert total_cost(rows) == biller.bill <= budget
