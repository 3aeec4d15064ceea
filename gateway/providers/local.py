"""The built-in decoder as a provider: neutral form in, the caller's dialect out."""

import time
from contextlib import closing

import msgspec

from gateway.config.endpoints import LocalEndpoint
from gateway.dialects import neutral
from gateway.dialects.base import ConversationDialect, Dialect, Request
from gateway.providers.base import Envelope, ExactSize, Outbound, Provider, Reply
from gateway.providers.engine_process import EngineProcess, Job
from local_engine import protocol


class LocalProvider(Provider):
    def __init__(self, endpoint: LocalEndpoint, preload: bool) -> None:
        self._model = endpoint.model
        self._engine = EngineProcess(endpoint.source, endpoint.model)
        if preload:
            self._engine.start()

    def speaks(self, dialect: Dialect) -> bool:
        return isinstance(dialect, ConversationDialect)

    async def prepare(self, request: Request, model: str, envelope: Envelope) -> Outbound:
        dialect = request.dialect
        assert isinstance(dialect, ConversationDialect)
        conversation = dialect.conversation(request)
        window = await self._engine.ready()
        turns = [protocol.Turn(message.role, message.text) for message in conversation.messages]
        with closing(self._engine.new_job()) as job:
            self._engine.tell(protocol.Encode(job.id, turns, conversation.prefill))
            encoded = await job.next()
        assert isinstance(encoded, protocol.Encoded)
        writer = dialect.writer(envelope.request_id, model, int(time.time()))
        size = ExactSize(encoded.length, window)
        return _LocalOutbound(
            self._engine, conversation, encoded.prompt, size, writer, request.stream
        )

    async def list_models(self) -> list[str]:
        return [self._model]

    async def close(self) -> None:
        await self._engine.close()


class _LocalOutbound(Outbound):
    size: ExactSize

    def __init__(
        self,
        engine: EngineProcess,
        conversation: neutral.Conversation,
        prompt: list[int],
        size: ExactSize,
        writer: neutral.Writer,
        stream: bool,
    ) -> None:
        self.size = size
        self._engine = engine
        self._conversation = conversation
        self._prompt = prompt
        self._writer = writer
        self._stream = stream
        self._cap = 0

    def set_cap(self, cap: int | None) -> list[str]:
        self._cap = cap or 0
        return self._conversation.dropped

    async def send(self) -> Reply:
        chosen = {k: v for k, v in vars(self._conversation.sampling).items() if v is not None}
        sampling, stop = protocol.Sampling(**chosen), self._conversation.stop
        job = self._engine.new_job()
        try:
            self._engine.tell(protocol.Generate(job.id, self._prompt, self._cap, sampling, stop))
            await job.next()
        except BaseException:
            job.close()
            raise
        return _LocalReply(job, self._writer, self.size.input_tokens, self._stream)

    async def count_tokens(self) -> bytes:
        return msgspec.json.encode({"input_tokens": self.size.input_tokens})


class _LocalReply(Reply):
    def __init__(self, job: Job, writer: neutral.Writer, input_tokens: int, streamed: bool) -> None:
        self.streamed = streamed
        self._job = job
        self._writer = writer
        self._input_tokens = input_tokens
        self._opening = writer.event(neutral.Started(input_tokens))
        self._finished = False

    async def read(self) -> bytes:
        if self._finished:
            return b""
        if self.streamed:
            # The opening waits for the first text, so that its time is the time to first token.
            data = self._opening + self._writer.event(await self._next_event())
            self._opening = b""
            return data
        texts = []
        while isinstance(event := await self._next_event(), neutral.TextDelta):
            texts.append(event.text)
        return self._writer.whole("".join(texts), event)

    def close(self) -> None:
        self._job.close()

    async def _next_event(self) -> neutral.TextDelta | neutral.Finished:
        report = await self._job.next()
        if isinstance(report, protocol.Text):
            return neutral.TextDelta(report.text)
        assert isinstance(report, protocol.Finished)
        self._finished = True
        return neutral.Finished(
            report.reason, self._input_tokens, report.output_tokens, report.stop_sequence
        )
