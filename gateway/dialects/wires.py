"""The formats that a conversation can be sent in."""

from gateway.dialects.anthropic.dialect import MESSAGES
from gateway.dialects.anthropic.read_reply import MessagesReader
from gateway.dialects.anthropic.write_request import MessagesDraft
from gateway.dialects.bedrock.frames import FrameSplitter
from gateway.dialects.bedrock.meter import ConverseMeter
from gateway.dialects.bedrock.read_reply import ConverseReader
from gateway.dialects.bedrock.write_request import ConverseDraft
from gateway.dialects.gemini.meter import GeminiMeter
from gateway.dialects.gemini.read_reply import GeminiReader
from gateway.dialects.gemini.write_request import GeminiDraft
from gateway.dialects.openai_chat.dialect import CHAT
from gateway.dialects.openai_chat.read_reply import ChatReader
from gateway.dialects.openai_chat.write_request import ChatDraft
from gateway.dialects.openai_responses.dialect import RESPONSES
from gateway.dialects.openai_responses.read_reply import ResponsesReader
from gateway.dialects.openai_responses.write_request import ResponsesDraft
from gateway.dialects.wire import Wire

GEMINI, CONVERSE, GEMINI_EMBEDDINGS = "gemini-generate", "bedrock-converse", "gemini-embed"

WIRES = {
    wire.api: wire
    for wire in (
        Wire(CHAT.api, ChatDraft, ChatReader, CHAT.meter),
        Wire(RESPONSES.api, ResponsesDraft, ResponsesReader, RESPONSES.meter),
        Wire(
            MESSAGES.api,
            MessagesDraft,
            MessagesReader,
            MESSAGES.meter,
            only_claude=True,
            has_claudes_seals=True,
        ),
        Wire(GEMINI, GeminiDraft, GeminiReader, lambda _: GeminiMeter()),
        Wire(
            CONVERSE,
            ConverseDraft,
            ConverseReader,
            lambda _: ConverseMeter(),
            FrameSplitter,
            has_claudes_seals=True,
        ),
    )
}
