"""A conversation, for a model that reads and writes text and nothing else."""

from typing import Any

from gateway.dialects.neutral.conversation import (
    Conversation,
    Media,
    Message,
    Reasoning,
    Text,
)
from gateway.errors import Untranslatable


class PlainText:
    def __init__(self, conversation: Conversation) -> None:
        spelt = conversation.spellings
        if conversation.tools:
            raise Untranslatable("tools", "this setting")
        if conversation.tool_choice.mode == "required":
            raise Untranslatable("tool_choice", "this setting")
        if conversation.format:
            raise Untranslatable(spelt["format"], "this setting")
        self.turns = [_turn(message) for message in conversation.messages if _says(message)]
        self.prefill = ""
        if conversation.continues:
            self.prefill = self.turns.pop()[1]
        self.sampling: dict[str, Any] = conversation.sampling
        self.stop = conversation.stop

        thinking, parts = conversation.thinking, list(conversation.parts())
        markers = filter(None, (*conversation.markers, conversation.marker))
        lost = {
            "thinking": thinking.enabled,
            "effort": thinking.effort,
            "reasoning_history": any(isinstance(part, Reasoning) for part in parts),
        }
        self.changed = [
            *conversation.changed,
            *conversation.openai_settings,
            *(marker.field for marker in markers),
            *(spelt.get(name, name) for name, value in lost.items() if value),
        ]


def _says(message: Message) -> bool:
    """An assistant's turn may be empty, or hold nothing but reasoning."""
    return any(not isinstance(part, Reasoning) and part != Text("") for part in message.parts) or (
        message.role == "user"
    )


def _turn(message: Message) -> tuple[str, str]:
    for part in message.parts:
        if isinstance(part, Media):
            raise Untranslatable(part.path, "anything but text")
        if not isinstance(part, Text | Reasoning):
            raise Untranslatable(message.path, "tool calls or their results")
    return "system" if message.instructs else message.role, message.text
