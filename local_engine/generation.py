"""Generates one answer: logits in, reports out."""

from collections.abc import Iterable, Iterator
from typing import Literal

from local_engine import protocol
from local_engine.checkpoint import Tensor
from local_engine.decoder import Decoder
from local_engine.grammar import Constraint
from local_engine.sampling import Sampler, top_logprobs
from local_engine.scheduler import Sequence
from local_engine.text_stream import TextStream
from local_engine.tool_calls import CallPart, CallReader


class Generation:
    def __init__(
        self, job: protocol.Generate, index: int, decoder: Decoder, constraint: Constraint | None
    ) -> None:
        self.job = job
        self.sequence = Sequence(job.prompt.copy(), job.salt)
        self.is_finished = False
        self._index = index
        self._decoder = decoder
        self._constraint = constraint
        self._sampler = Sampler(job.sampling, job.prompt, index)
        # The prompt's end decides whether the first word gets a space before it. The only special
        # tokens that a grammar lets through are those around a call.
        self._characters = decoder.chat.tokenizer.decode_stream(
            job.prompt[-8:], skip_special_tokens=constraint is None
        )
        self._calls = CallReader(job.grammar.calls if job.grammar else "never")
        self._text = TextStream(job.stop)
        self._logprobs: list[protocol.Logprobs] = []

    def advance(self, logits: Tensor) -> Iterator[protocol.Output]:
        constraint = self._constraint
        token = self._sampler.pick(logits, constraint.allowed() if constraint else None)
        self.sequence.tokens.append(token)
        ended = token in self._decoder.chat.end_tokens
        if not ended:
            if constraint:
                constraint.take(token)
                ended = constraint.is_complete
            self._note_logprobs(logits, token)
            yield from self._say(self._calls.push(self._characters.step(token) or ""))
        if ended or self._text.stopped_by or self._written >= self.job.max_tokens:
            yield from self.finish("end" if ended else "length")

    def finish(self, reason: Literal["end", "length"]) -> Iterator[protocol.Output]:
        """Ends the answer. An incomplete character is dropped."""
        self.is_finished = True
        yield from self._say(self._calls.flush())
        stop = self._text.stopped_by
        if not stop:
            yield from self._show(self._text.flush(), always=bool(self._logprobs))
        why: Literal["end", "length", "stop_sequence"] = "stop_sequence" if stop else reason
        yield protocol.Completed(self.job.id, self._index, why, self._written, stop)

    @property
    def _written(self) -> int:
        return len(self.sequence.tokens) - len(self.job.prompt)

    def _note_logprobs(self, logits: Tensor, token: int) -> None:
        """Queues a text token's log-probabilities, to go out with the next text."""
        if self.job.logprobs is not None and self._calls.part == "text":
            spelt = self._decoder.vocabulary.tokens
            ranked = top_logprobs(logits, token, self.job.logprobs)
            picked, *top = ((spelt[each], logprob) for each, logprob in ranked)
            self._logprobs.append(protocol.Logprobs(*picked, tuple(top)))

    def _say(self, parts: Iterable[tuple[CallPart, str]]) -> Iterator[protocol.Output]:
        for part, text in parts:
            if self._text.stopped_by:
                return
            if part == "text":
                yield from self._show(self._text.push(text))
            elif part == "name":
                yield from self._show(self._text.flush())
                self._logprobs.clear()
                yield protocol.Calling(self.job.id, self._index, text)
            else:
                yield protocol.Arguments(self.job.id, self._index, text)

    def _show(self, text: str, always: bool = False) -> Iterator[protocol.GeneratedText]:
        if text or always:
            logprobs, self._logprobs = tuple(self._logprobs), []
            yield protocol.GeneratedText(self.job.id, self._index, text, logprobs)
