"""The well-known vendors: where each is, and how its API differs from the usual."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["openai", "openai-compatible", "anthropic"]
CapField = Literal["max_tokens", "max_completion_tokens"]

_EITHER_CAP: tuple[CapField, ...] = ("max_tokens", "max_completion_tokens")


@dataclass(frozen=True)
class Vendor:
    kind: Kind = "openai-compatible"
    base_url: str | None = None
    key_variable: str | None = None
    """The usual environment variable of a vendor that needs a key."""
    price_list: str | None = None
    """Its id in genai-prices."""
    cap_fields: tuple[CapField, ...] = ("max_tokens",)
    """The Chat fields in which it obeys an output cap. The gateway writes the first."""
    ask_stream_usage: bool = True
    states_cost: bool = False
    """Whether `usage.cost` in a reply is the charge in dollars."""
    resells: bool = False
    """Whether it serves other vendors' models as `vendor/model`."""


VENDORS = {
    "openai": Vendor(
        "openai",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "openai",
        cap_fields=("max_completion_tokens", "max_tokens"),
    ),
    "anthropic": Vendor("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY", "anthropic"),
    "groq": Vendor(
        base_url="https://api.groq.com/openai/v1",
        key_variable="GROQ_API_KEY",
        price_list="groq",
        cap_fields=_EITHER_CAP,
    ),
    "mistral": Vendor(
        base_url="https://api.mistral.ai/v1",
        key_variable="MISTRAL_API_KEY",
        price_list="mistral",
        ask_stream_usage=False,
    ),
    "deepseek": Vendor(
        base_url="https://api.deepseek.com", key_variable="DEEPSEEK_API_KEY", price_list="deepseek"
    ),
    "together": Vendor(
        base_url="https://api.together.xyz/v1",
        key_variable="TOGETHER_API_KEY",
        price_list="together",
    ),
    "openrouter": Vendor(
        base_url="https://openrouter.ai/api/v1",
        key_variable="OPENROUTER_API_KEY",
        price_list="openrouter",
        cap_fields=_EITHER_CAP,
        states_cost=True,
        resells=True,
    ),
    "ollama": Vendor(base_url="http://localhost:11434/v1"),
    "vllm": Vendor(base_url="http://localhost:8000/v1", cap_fields=_EITHER_CAP),
}

UNKNOWN_VENDOR = Vendor()
