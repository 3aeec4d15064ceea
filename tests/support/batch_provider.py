"""OpenAI's Files and Batches, and Anthropic's Message Batches. A batch ends when a test says so."""

import email
import json
import time
from itertools import count

from aiohttp import web
from anthropic.types.messages.batch_create_params import BatchCreateParams as MessageBatchParams
from openai.types.batch_create_params import BatchCreateParams

from tests.support.fake_provider import chat_reply, chat_usage, message_reply
from tests.support.harness import PROVIDER_KEY
from tests.support.strict.sdk_types import Rejected, check, require

NOW = "2026-12-01T00:00:00Z"
_REPLIES = {
    "/v1/chat/completions": chat_reply(chat_usage(10, 2), service_tier="default"),
    "/v1/embeddings": {"data": [], "usage": {"prompt_tokens": 10}},
    "/v1/responses": {"id": "resp_1", "object": "response", "status": "completed", "output": []}
    | {"usage": {"input_tokens": 10, "output_tokens": 2}},
}
_MESSAGE = message_reply({"input_tokens": 10, "output_tokens": 2, "service_tier": "batch"})


def _jsonl(items):
    return "".join(f"{json.dumps(each)}\n" for each in items).encode()


class BatchProvider:
    """A line that runs uses 10 tokens in and 2 out."""

    def __init__(self, provider):
        self.files, self.contents, self.batches, self.lines = {}, {}, {}, {}
        self.after_creating = None
        """Awaited between taking a batch and saying so."""
        self._provider = provider
        self._numbers = count(1)
        provider.answer = self.answer

    def add_file(self, content, purpose="batch", name="file.jsonl"):
        file_id = f"file-{next(self._numbers)}"
        self.contents[file_id] = content
        self.files[file_id] = {"id": file_id, "object": "file", "bytes": len(content)} | {
            "created_at": int(time.time()),
            "filename": name,
            "purpose": purpose,
            "status": "processed",
        }
        return self.files[file_id]

    def end(self, batch_id, status="completed", fates=()):
        """`fates` are those of the first lines: `error`, `expired`, `cancelled` or `lost`."""
        fate = dict(enumerate(fates)).get
        lines = [(x, fate(n)) for n, x in enumerate(self.lines[batch_id]) if fate(n) != "lost"]
        lines.reverse()
        batch = self.batches[batch_id]
        if batch_id.startswith("msgbatch"):
            self.contents[batch_id] = _jsonl(self._message_result(*each) for each in lines)
            url = f"{self._provider.url}/v1/messages/batches/{batch_id}/results"
            batch |= {"processing_status": "ended", "results_url": url}
            return
        batch["status"] = status
        for name, failed in (("output_file_id", False), ("error_file_id", True)):
            results = [self._result(*each) for each in lines if bool(each[1]) == failed]
            if results and status != "failed":
                batch[name] = self.add_file(_jsonl(results), "batch_output")["id"]

    @staticmethod
    def _result(line, fate):
        head = {"id": "batch_req_1", "custom_id": line["custom_id"]}
        if fate in ("expired", "cancelled"):
            return head | {"response": None, "error": {"code": f"batch_{fate}", "message": "No"}}
        status, body = (400, {"error": {}}) if fate else (200, _REPLIES[line["url"]])
        response = {"status_code": status, "request_id": f"of-{line['custom_id']}", "body": body}
        return head | {"response": response, "error": None}

    @staticmethod
    def _message_result(line, fate):
        error = {"type": "error", "error": {"type": "api_error", "message": "No"}}
        result = {
            None: {"type": "succeeded", "message": _MESSAGE},
            "error": {"type": "errored", "error": error},
            "expired": {"type": "expired"},
            "cancelled": {"type": "canceled"},
        }[fate]
        return {"custom_id": line["custom_id"], "result": result}

    async def answer(self, request, seen):
        steps = request.path.removeprefix("/v1/").removeprefix("messages/").split("/")
        if steps[0] not in ("files", "batches"):
            return await self._provider.usual(request, seen)
        try:
            keys = seen.headers.get("x-api-key"), seen.headers.get("authorization")
            require(keys in ((PROVIDER_KEY, None), (None, f"Bearer {PROVIDER_KEY}")), "Key?", 401)
            found = await self._serve(request, seen, *steps)
        except Rejected as problem:
            return web.json_response({"error": {"message": str(problem)}}, status=problem.status)
        return web.Response(body=found) if isinstance(found, bytes) else web.json_response(found)

    async def _serve(self, request, seen, kind, name=None, action=None):
        known = self.files if kind == "files" else self.batches
        if name is None and request.method == "GET":
            return {"data": list(known.values())[::-1], "has_more": False}
        if name is None:
            return self._upload(seen) if kind == "files" else await self._create(request, seen)
        require(name in known, f"No such object: {name}", 404)
        if request.method == "DELETE":
            del known[name]
            return {"id": name, "deleted": True, "object": "file", "type": "message_batch_deleted"}
        if action == "cancel":
            known[name] |= {"status": "cancelling", "processing_status": "canceling"}
        return self.contents[name] if action in ("content", "results") else known[name]

    def _upload(self, seen):
        head = f"content-type: {seen.headers['content-type']}\r\n\r\n".encode()
        parts = email.message_from_bytes(head + seen.content).get_payload()
        form = {part.get_param("name", header="content-disposition"): part for part in parts}
        file = form["file"]
        content = file.get_payload(decode=True)
        require(not content.startswith(b"\xef\xbb\xbf"), "Invalid file format.")
        return self.add_file(content, form["purpose"].get_payload(), file.get_filename())

    async def _create(self, request, seen):
        require(seen.headers["content-type"] == "application/json", "Send JSON.")
        body = seen.body
        if "messages" in request.path:
            check(body | {"requests": body["requests"][:3]}, MessageBatchParams)
            counts = dict.fromkeys(("canceled", "errored", "expired", "processing", "succeeded"), 0)
            batch = {"id": f"msgbatch_{next(self._numbers)}", "type": "message_batch"} | {
                "processing_status": "in_progress",
                "request_counts": counts,
                "created_at": NOW,
                "expires_at": NOW,
            }
            lines = body["requests"]
        else:
            check(body, BatchCreateParams)
            lines = list(map(json.loads, self.contents[body["input_file_id"]].splitlines()))
            require(len({line["body"]["model"] for line in lines}) == 1, "One model for a batch.")
            batch = {"id": f"batch_{next(self._numbers)}", "object": "batch"} | body
            batch |= {"status": "in_progress", "created_at": int(time.time())}
        self.batches[batch["id"]], self.lines[batch["id"]] = batch, lines
        if self.after_creating:
            await self.after_creating()
        return batch
