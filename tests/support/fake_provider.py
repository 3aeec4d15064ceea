"""A hosted provider on loopback. It speaks both dialects, and remembers what it was sent."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web


@dataclass
class Seen:
    path: str
    headers: dict
    content: bytes
    hung_up: bool = False

    @property
    def body(self):
        return json.loads(self.content)

    @property
    def cap(self):
        return (body := self.body).get("max_completion_tokens") or body.get("max_tokens")


def event(data, name=None):
    return (f"event: {name}\n" if name else "").encode() + f"data: {json.dumps(data)}\n\n".encode()


def chunk(text=None, finish=None, **more):
    choice = {"index": 0, "delta": {"content": text} if text else {}, "finish_reason": finish}
    return event(
        {"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [choice]} | more
    )


def chat_usage(prompt, completion, **more):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return counts | {"total_tokens": prompt + completion} | more


def chat_reply(usage, finish="stop", text="Hi", **more):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": finish,
    }
    head = {"id": "chatcmpl-1", "object": "chat.completion"}
    return head | {"choices": [choice], "usage": usage} | more


def chat_events(words, usage=None):
    ending = [chunk(usage=usage, choices=[])] if usage else []
    return [*map(chunk, words), chunk(finish="stop"), *ending, b"data: [DONE]\n\n"]


def message_reply(usage, **more):
    head = {"id": "msg_1", "type": "message", "role": "assistant", "stop_reason": "end_turn"}
    return head | {"content": [{"type": "text", "text": "Hi"}], "usage": usage} | more


def named(kind, **parts):
    return event({"type": kind} | parts, kind)


def message_events(words, usage):
    start = message_reply(usage | {"output_tokens": 1}, content=[], stop_reason=None)
    deltas = [{"type": "text_delta", "text": word} for word in words]
    return [
        named("message_start", message=start),
        named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(named("content_block_delta", index=0, delta=delta) for delta in deltas),
        named("content_block_stop", index=0),
        named(
            "message_delta",
            delta={"stop_reason": "end_turn"},
            usage={"output_tokens": usage["output_tokens"]},
        ),
        named("message_stop"),
    ]


async def stream(request, parts, status=200, content_type="text/event-stream"):
    """Bytes are written, a number is a pause in seconds, and an asyncio.Event is waited for."""
    response = web.StreamResponse(status=status, headers={"content-type": content_type})
    await response.prepare(request)
    for part in parts:
        if isinstance(part, bytes):
            await response.write(part)
        elif isinstance(part, asyncio.Event):
            await part.wait()
        else:
            await asyncio.sleep(part)
    return response


FOREVER = 3600


class FakeProvider:
    """By default it answers "Hi there" for 10 tokens in and 2 out. Set `answer` to change that."""

    def __init__(self):
        self.seen = []
        self.answer = self.usual

    async def __aenter__(self):
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def replies(self, body, status=200, headers=None):
        async def answer(request, seen):
            return web.json_response(body, status=status, headers=headers)

        self.answer = answer

    def streams(self, *parts):
        self.answer = lambda request, seen: stream(request, parts)

    async def usual(self, request, seen):
        if request.method == "GET":
            return web.json_response({"data": [{"id": "listed-model"}]})
        words, body = ["Hi", " there"], seen.body
        if body["model"] == "rejected":
            return web.json_response({"error": {"message": "No such model"}}, status=404)
        if request.path.endswith("/count_tokens"):
            return web.json_response({"input_tokens": 10})
        if request.path.endswith("/embeddings"):
            data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
            return web.json_response({"data": data, "usage": {"prompt_tokens": 10}})
        if request.path.endswith("/messages"):
            usage = {"input_tokens": 10, "output_tokens": 2}
            if body.get("stream"):
                return await stream(request, message_events(words, usage))
            return web.json_response(message_reply(usage))
        if body.get("stream"):
            asked = body.get("stream_options", {}).get("include_usage")
            return await stream(request, chat_events(words, asked and chat_usage(10, 2)))
        return web.json_response(chat_reply(chat_usage(10, 2)))

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        seen = Seen(request.path_qs, headers, await request.read())
        self.seen.append(seen)
        try:
            return await self.answer(request, seen)
        except (asyncio.CancelledError, ConnectionError):
            seen.hung_up = True
            raise asyncio.CancelledError from None
