"""Turns an answer's tokens into text as they come: whole characters, and no stop sequence."""

from collections.abc import Sequence

from tokenizers import CompiledTokenizer


class TextStream:
    def __init__(
        self, tokenizer: CompiledTokenizer, prompt: Sequence[int], stop: Sequence[str]
    ) -> None:
        self.stopped_by: str | None = None
        # The prompt's end decides whether the first word gets a space before it.
        self._decoder = tokenizer.decode_stream(prompt[-8:], skip_special_tokens=True)
        self._stop = [sequence for sequence in stop if sequence]
        self._held = ""

    def push(self, token: int) -> str:
        """The text that is now safe to show. What may begin a stop sequence is held back."""
        text = self._held + (self._decoder.step(token) or "")
        if found := [(at, stop) for stop in self._stop if (at := text.find(stop)) >= 0]:
            at, self.stopped_by = min(found)
            self._held = ""
            return text[:at]
        safe = next(
            at
            for at in range(len(text) + 1)
            if at == len(text) or any(stop.startswith(text[at:]) for stop in self._stop)
        )
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, now that the answer has ended. Half a character is dropped."""
        held, self._held = self._held, ""
        return held
