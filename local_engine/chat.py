"""A model's tokenizer and chat template: conversations in, token ids out."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from local_engine.checkpoint import Checkpoint, CheckpointError
from local_engine.protocol import Turn


class ConversationError(Exception):
    """The model's template does not take this conversation."""


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Token(msgspec.Struct):
    content: str


class _TokenizerConfig(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class ChatFormat:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.read_json("tokenizer_config.json", _TokenizerConfig)
        self._bos, self._eos = _spelling(config.bos_token), _spelling(config.eos_token)
        try:
            self.tokenizer = Tokenizer.from_str(checkpoint.read_text("tokenizer.json")).compile()
            self._template = _sandbox().from_string(_template_source(checkpoint, config))
        except (ValueError, jinja2.TemplateError) as error:
            raise CheckpointError(
                f"The tokenizer or chat template of {checkpoint.source} is damaged: {error}."
            ) from error
        self.end_tokens = _end_tokens(checkpoint)
        if (eos := self.tokenizer.token_to_id(self._eos)) is not None:
            self.end_tokens.add(eos)

    def encode(self, turns: Sequence[Turn], prefill: str = "") -> list[int]:
        try:
            text = self._template.render(
                messages=msgspec.to_builtins(turns),
                add_generation_prompt=True,
                bos_token=self._bos,
                eos_token=self._eos,
            )
        except jinja2.TemplateError as error:
            raise ConversationError(f"The model's chat template refused: {error}") from error
        # The template writes the special tokens itself.
        encoding = self.tokenizer.encode(
            text + prefill, add_special_tokens=False, padding=None, truncation=None
        )
        return list(encoding.ids)


def _spelling(token: str | _Token | None) -> str:
    return token.content if isinstance(token, _Token) else token or ""


def _end_tokens(checkpoint: Checkpoint) -> set[int]:
    tokens: set[int] = set()
    for name in filter(checkpoint.has, ["config.json", "generation_config.json"]):
        listed = checkpoint.read_json(name, _EndTokens).eos_token_id
        tokens.update([listed] if isinstance(listed, int) else listed or [])
    return tokens


def _template_source(checkpoint: Checkpoint, config: _TokenizerConfig) -> str:
    if checkpoint.has("chat_template.jinja"):
        return checkpoint.read_text("chat_template.jinja")
    if isinstance(config.chat_template, str):
        return config.chat_template
    for named in config.chat_template or []:
        if named.name == "default":
            return named.template
    raise CheckpointError(
        f"{checkpoint.source} has no chat template. Choose its instruction-tuned version."
    )


def _sandbox() -> jinja2.Environment:
    """A template is a stranger's code. It gets the helpers that Hugging Face gives it, no more."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, **options: Any) -> str:
        return json.dumps(value, **{"ensure_ascii": False, **options})

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now(UTC).strftime(pattern)
    return sandbox
