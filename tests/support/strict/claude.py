"""The rules that Claude applies to a request at any of its hosts, on Anthropic's own blocks."""

import re
from itertools import pairwise

from tests.support.strict.model import signature
from tests.support.strict.sdk_types import require


def check_turns(turns):
    """`turns` are pairs of a role and its blocks."""
    require(turns[0][0] == "user", "The first message must be the user's.")
    ids = [block["id"] for _, blocks in turns for block in blocks if block["type"] == "tool_use"]
    require(len(ids) == len(set(ids)), "tool_use ids must be unique.")
    require(all(re.fullmatch(r"[\w-]+", each) for each in ids), "A tool_use id is malformed.")
    for (_, before), (_, blocks) in pairwise([("", []), *turns]):
        require(blocks, "A message must have content.")
        calls = [block["id"] for block in before if block["type"] == "tool_use"]
        leading = [block.get("tool_use_id") for block in blocks[: len(calls)]]
        results = [block for block in blocks if block["type"] == "tool_result"]
        matched = set(leading) == set(calls) and len(results) == len(calls)
        require(matched, "Each tool_use needs its tool_result at the start of the next message.")
        for block in blocks:
            require(block.get("text", "x").strip(), "Text blocks must not be blank.")
            if block["type"] == "thinking":
                valid = block["signature"] == signature("claude", block["thinking"])
                require(valid, "Invalid `signature` in `thinking` block.")


def check_settings(settings, turns, model):
    thinking = settings.get("thinking") or {"type": "disabled"}
    older = bool(re.search(r"-4-[015]", model))
    require(thinking["type"] != ("adaptive" if older else ""), "Adaptive thinking is unsupported.")
    if re.search(r"-4-[78]|[a-z]-5", model):
        require(thinking["type"] != "enabled", "Use thinking.type.adaptive with this model.")
        require("temperature" not in settings, "`temperature` is deprecated for this model.")
    require(settings.get("temperature", 0) <= 1, "temperature: range is 0 to 1.")
    require(not {"temperature", "top_p"} <= settings.keys(), "Send temperature or top_p, not both.")
    if thinking["type"] != "disabled":
        require(settings.get("temperature", 1) == 1, "temperature must be 1 with thinking.")
    if thinking["type"] == "enabled":
        require(1024 <= thinking["budget_tokens"] < settings["max_tokens"], "Bad budget_tokens.")
        require(not settings.get("forced"), "Thinking may not be enabled with a forced tool.")
        if turns[-1][1][0]["type"] == "tool_result":
            began = turns[-2][1][0]["type"] in ("thinking", "redacted_thinking")
            require(began, "A final assistant message must start with a thinking block.")
    return thinking["type"] != "disabled"


def check_markers(lifetimes):
    require(len(lifetimes) <= 4, "A maximum of 4 blocks with cache_control may be provided.")
    require(lifetimes == sorted(lifetimes), "A 1h marker must not come after a 5m one.")
