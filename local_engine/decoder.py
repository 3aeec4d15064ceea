"""A loaded model, and the steps by which it writes one answer."""

from collections.abc import Iterator

from local_engine.architecture import read_architecture
from local_engine.chat import ChatFormat
from local_engine.checkpoint import Checkpoint
from local_engine.kv_cache import KVCache
from local_engine.model import Model
from local_engine.protocol import Finished, Generate, Text
from local_engine.sampling import Sampler
from local_engine.text_stream import TextStream

PREFILL_CHUNK = 256
"""Prompt tokens read in one step. It bounds both attention's memory and the wait for a cancel."""


class Decoder:
    def __init__(self, source: str) -> None:
        checkpoint = Checkpoint(source)
        architecture = read_architecture(checkpoint)
        self.context_window = architecture.context_window
        self.chat = ChatFormat(checkpoint)
        self.model = Model(architecture, checkpoint.read_weights())

    def generate(self, job: Generate) -> Iterator[Text | Finished | None]:
        """Prefill, then decode. A step runs the model at most once; None means no news."""
        cache = KVCache(self.model.architecture)
        sampler = Sampler(job.sampling, job.prompt)
        stream = TextStream(self.chat.tokenizer, job.prompt, job.stop)
        limit = min(job.max_tokens, self.context_window - len(job.prompt))

        unread, written, ended = job.prompt, 0, False
        while written < limit and not ended and stream.stopped_by is None:
            hidden = self.model.forward(unread[:PREFILL_CHUNK], cache)
            if unread := unread[PREFILL_CHUNK:]:
                yield None
                continue
            token = sampler.pick(self.model.logits(hidden[-1]))
            unread, written, ended = [token], written + 1, token in self.chat.end_tokens
            text = "" if ended else stream.push(token)
            yield Text(job.id, text) if text else None

        if text := stream.flush():
            yield Text(job.id, text)
        if stream.stopped_by is not None:
            yield Finished(job.id, "stop_sequence", written, stream.stopped_by)
        else:
            yield Finished(job.id, "end" if ended else "length", written)
