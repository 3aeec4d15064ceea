"""A small checkpoint with random weights and one token for each byte."""

import json

import numpy as np
from safetensors.numpy import save_file

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_tiny_model(folder, template=TEMPLATE, **settings):
    folder.mkdir()
    config = {
        "model_type": "llama",
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "intermediate_size": 64,
        "tie_word_embeddings": False,
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {
            "type": "BPE",
            "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)},
            "merges": [],
            "byte_fallback": True,
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    (folder / "config.json").write_text(json.dumps(config := config | settings))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    save_file(_weights(config), folder / "model.safetensors")
    return folder


def _weights(config):
    hidden, inner, heads = (
        config[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    size = config.get("head_dim", hidden // heads)
    queries, keys = heads * size, config["num_key_value_heads"] * size
    in_a_layer = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    if config["model_type"] == "qwen2":
        widths = {"q": queries, "k": keys, "v": keys}
        in_a_layer |= {f"self_attn.{name}_proj.bias": (n,) for name, n in widths.items()}
    if config["model_type"] == "qwen3":
        in_a_layer |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    shapes = {
        "model.embed_tokens.weight": (256, hidden),
        "lm_head.weight": (128, hidden),  # It writes only ASCII, so each token is text.
        "model.norm.weight": (hidden,),
        **{f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in in_a_layer.items()},
    }
    random = np.random.default_rng(0)
    return {name: _drawn(random, name, shape).astype(np.float32) for name, shape in shapes.items()}


def _drawn(random, name, shape):
    """Rounding a matrix to int8 loses nothing, so a kernel's own error is not hidden by that."""
    if len(shape) == 1:
        return random.normal("norm" in name, 0.3, shape)
    steps = random.integers(-80, 80, shape)
    steps[:, ::64] = random.choice([-127, 127], steps[:, ::64].shape)
    return steps * 2.0 ** np.round(np.log2(0.025 / shape[1] ** 0.5) + random.random((shape[0], 1)))
