"""Claude's rules for thinking, sampling and cache markers, which hold at each of its hosts."""

from dataclasses import replace

from gateway.dialects.neutral.conversation import (
    Json,
    Marker,
    Message,
    Part,
    Reasoning,
    Text,
    ToolResult,
)
from gateway.dialects.wire import BUDGETS, Draft, present

MAX_MARKERS = 4


def cache_control(marker: Marker | None) -> Json:
    if marker is None:
        return {}
    return {"cache_control": present({"type": "ephemeral", "ttl": "1h" if marker.long else None})}


def is_not_blank(part: Part) -> bool:
    return not isinstance(part, Text) or bool(part.text.strip())


class ClaudeDraft(Draft):
    """For a format that can reach Claude. A subclass calls `_prepare` first."""

    def _prepare(self) -> tuple[list[Part], list[Message]]:
        conversation = self._conversation
        system, turns = self._turns(is_not_blank)
        self._began_unthinking = _began_unthinking(turns)
        self._markers_left = len(conversation.markers) + bool(conversation.marker)
        self._had_short_marker = False
        if not all(is_not_blank(part) or not part.marker for part in conversation.parts()):
            self._report_markers()
        if turns[-1].role == "assistant" and not conversation.continues:
            self.report("messages")  # It will be taken for the start of the answer.
        if self._can.budgets and conversation.thinking.budget:
            self.thinking_budget = conversation.thinking.budget
        return system, turns

    def _allowed(self, marker: Marker | None) -> Marker | None:
        """Called in the prompt's order. The last four stay, and no long one follows a short."""
        if marker is None:
            return None
        self._markers_left -= 1
        if self._markers_left >= MAX_MARKERS or not (self._to.is_claude or self._can.cache_markers):
            self.report(marker.field)
            return None
        kept = replace(marker, lifetime=None) if self._had_short_marker else marker
        if marker.lifetime in ("30m", "12h") or marker.long != kept.long:
            self.report(f"{marker.field}.ttl")
        self._had_short_marker |= not kept.long
        return kept

    def _thinking(self, cap: int) -> tuple[Json | None, str | None]:
        """The `thinking` field, and the effort."""
        asked, can = self._conversation.thinking, self._can
        if asked.enabled is False and not can.always_thinks:
            return None, None
        if can.efforts and not self.thinking_budget:
            display = {True: "summarized", False: "omitted", None: None}[asked.summary]
            adaptive = present({"type": "adaptive", "display": display})
            if asked.enabled and self._conversation.tool_choice.mode == "required":
                self.report("thinking")
                return None, self._effort()
            return adaptive if asked.enabled else None, self._effort()
        budget = self._budget(cap)
        if budget is None:
            self._report_thinking()
            return None, None
        if asked.effort and (asked.budget or budget != BUDGETS[asked.effort]):
            self.report("effort")
        return {"type": "enabled", "budget_tokens": budget}, None

    def _budget(self, cap: int) -> int | None:
        """It must fit the cap, and cannot start in mid-turn or go with a forced tool."""
        asked, budgets = self._conversation.thinking, self._can.budgets
        forced = self._conversation.tool_choice.mode == "required"
        if not asked.enabled or budgets is None or forced or self._began_unthinking:
            return None
        if asked.budget:
            return asked.budget
        budget = max(budgets.start, min(BUDGETS[asked.effort or "medium"], cap // 2))
        return budget if budget < cap else None

    def _claudes_sampling(self, thinks: bool) -> Json:
        """In Anthropic's names."""
        takes = () if thinks else ("temperature", "top_p", "top_k")
        chosen = self._sampling({name: name for name in takes})
        if "temperature" in chosen and "top_p" in chosen:
            self.report("top_p")
            del chosen["top_p"]
        return self._within_one(chosen)

    def _within_one(self, sampling: Json) -> Json:
        if sampling.get("temperature", 0) > 1:
            self.report("temperature")
            sampling["temperature"] = 1
        return sampling


def _began_unthinking(turns: list[Message]) -> bool:
    """Whether a run of tool calls is under way, and its first step shows no thinking."""
    first = None
    for turn in turns:
        if turn.role == "assistant":
            first = first or turn
        elif not isinstance(turn.parts[0], ToolResult):
            first = None
    return first is not None and not isinstance(first.parts[0], Reasoning)
