"""The built-in decoder as a provider: neutral form in, the caller's dialect out."""

import time
from contextlib import closing
from dataclasses import replace

from gateway.catalog.models import ModelFacts
from gateway.catalog.usage import Tokens
from gateway.config.endpoints import LocalEndpoint
from gateway.dialects.base import ConversationDialect, Request
from gateway.dialects.neutral.events import Finished, Started, TextDelta
from gateway.dialects.neutral.writer import Heading, Writer
from gateway.dialects.passage import Passage, Verbatim
from gateway.dialects.plain_text import PlainText
from gateway.providers.base import Envelope, ExactSize, Outbound, Provider, Reply
from gateway.providers.engine_process import EngineProcess, Job
from local_engine import protocol


class LocalProvider(Provider):
    def __init__(self, endpoint: LocalEndpoint, preload: bool) -> None:
        self._model = endpoint.model
        self._engine = EngineProcess(endpoint.source, endpoint.model)
        if preload:
            self._engine.start()

    async def prepare(self, request: Request, model: ModelFacts, envelope: Envelope) -> Outbound:
        dialect = request.dialect
        assert isinstance(dialect, ConversationDialect)
        conversation = dialect.conversation(request)
        plain = PlainText(conversation)
        window = await self._engine.ready()
        turns = [protocol.Turn(role, text) for role, text in plain.turns]
        with closing(self._engine.new_job()) as job:
            self._engine.tell(protocol.Encode(job.id, turns, plain.prefill))
            encoded = await job.next()
        assert isinstance(encoded, protocol.Encoded)
        heading = Heading(envelope.request_id, self._model, int(time.time()), conversation)
        # The meter must see the usage. It hides that from a client that did not ask for it.
        writer = dialect.writer(replace(request, stream_usage=True), heading)
        size = ExactSize(encoded.length, window)
        return _LocalOutbound(self._engine, request, plain, encoded.prompt, size, writer)

    async def list_models(self) -> list[str]:
        return [self._model]

    async def close(self) -> None:
        await self._engine.close()


class _LocalOutbound(Outbound):
    size: ExactSize

    def __init__(
        self,
        engine: EngineProcess,
        request: Request,
        plain: PlainText,
        prompt: list[int],
        size: ExactSize,
        writer: Writer,
    ) -> None:
        self.size = size
        self._engine = engine
        self.request = replace(request, least_cap=0)
        self._plain = plain
        self._prompt = prompt
        self._writer = writer
        self._cap = 0

    def set_cap(self, cap: int | None) -> list[str]:
        self._cap = cap or 0
        return self._plain.changed

    async def send(self) -> Reply:
        sampling, stop = protocol.Sampling(**self._plain.sampling), self._plain.stop
        job = self._engine.new_job()
        try:
            self._engine.tell(protocol.Generate(job.id, self._prompt, self._cap, sampling, stop))
            await job.next()
        except BaseException:
            job.close()
            raise
        return _LocalReply(job, self._writer, self.size.input_tokens, self.request.stream)

    def passage(self, likely_input: int) -> Passage:
        return Verbatim(self.request.dialect.meter(self.request))


class _LocalReply(Reply):
    def __init__(self, job: Job, writer: Writer, input_tokens: int, streamed: bool) -> None:
        self.streamed = streamed
        self._job = job
        self._writer = writer
        self._input_tokens = input_tokens
        self._opening = writer.write(Started(input_tokens))
        self._finished = False

    async def read(self) -> bytes:
        if self._finished:
            return b""
        if self.streamed:
            # The opening waits for the first text, so that its time is the time to first token.
            data = self._opening + self._writer.write(await self._next_event())
            self._opening = b""
            return data
        while not self._finished:
            self._writer.write(await self._next_event())
        return self._writer.whole()

    def close(self) -> None:
        self._job.close()

    async def _next_event(self) -> TextDelta | Finished:
        report = await self._job.next()
        if isinstance(report, protocol.Text):
            return TextDelta(report.text)
        assert isinstance(report, protocol.Finished)
        self._finished = True
        tokens = Tokens(input=self._input_tokens, output=report.output_tokens)
        return Finished(report.reason, tokens, report.stop_sequence)
