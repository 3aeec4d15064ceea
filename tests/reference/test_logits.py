"""The decoder against transformers. It needs PyTorch, so only `make check-decoder` runs it."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from local_engine.chat import ChatFormat
from local_engine.checkpoint import Checkpoint
from local_engine.protocol import Turn
from tests.support.engine import load, logits_of, surprise
from tests.support.tiny_model import write_tiny_model

PYTHON = os.path.abspath(os.environ["REFERENCE_PYTHON"])
SMALL = {
    "vocab_size": 100,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def compare(kind, folder, given):
    """Returns the tokens that transformers ran, having checked the logits at every position."""
    script = Path(__file__).with_name("transformers_side.py")
    subprocess.run(
        [PYTHON, script, "theirs.npz", kind, folder, json.dumps(given)],
        check=True,
        stderr=subprocess.DEVNULL,
    )
    theirs = np.load("theirs.npz")
    tokens, theirs = theirs["tokens"].tolist(), theirs["logits"]
    if kind == "random":
        for file in write_tiny_model(folder.with_name("words")).glob("tokenizer*"):
            file.rename(folder / file.name)
    plain, fast = (logits_of(load(folder, precision=each), tokens) for each in ("float32", "int8"))
    worst, typical = np.abs(plain - theirs).max(), np.sqrt(np.mean((fast - theirs) ** 2))
    ratio = np.exp(surprise(fast, tokens).mean() - surprise(theirs, tokens).mean())
    print(
        f"\n{len(tokens)} positions, logits up to {np.abs(theirs).max():.0f}. float32 is off by "
        f"{worst:.1e} at most, and int8 by {typical:.3f} (RMS), with {ratio:.4f} of the perplexity."
    )
    assert worst < 2e-3
    assert (plain.argmax(-1) == theirs.argmax(-1)).all()
    assert typical < 0.06 * theirs.std()
    assert ratio == pytest.approx(1, abs=0.01)
    return tokens


def test_the_default_model(model_folder):
    licence = (Path(__file__).parents[2] / "LICENSE").read_text()[:4000]
    turns = [Turn("user", "Grüße 🙂"), Turn("assistant", "Hi!"), Turn("user", f"Sum up: {licence}")]
    tokens = compare("real", model_folder, [{"role": t.role, "content": t.content} for t in turns])
    assert ChatFormat(Checkpoint(str(model_folder))).encode(turns) == tokens


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        {"model_type": "llama", "rope_parameters": LLAMA_3, "tie_word_embeddings": True},
        {"model_type": "llama", "rope_parameters": {"rope_type": "linear", "factor": 4.0}},
        {"model_type": "mistral", "sliding_window": 16},
        {"model_type": "qwen2"},
        {"model_type": "qwen3", "head_dim": 16},
    ],
    ids=["biases", "llama3", "linear", "mistral", "qwen2", "qwen3"],
)
def test_a_small_random_sharded_checkpoint(tmp_path, config):
    compare("random", tmp_path / "model", SMALL | config)
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 1
