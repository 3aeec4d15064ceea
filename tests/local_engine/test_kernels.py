"""The int8 path against the float32 one."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numba.core.codegen import get_host_cpu_features
from safetensors.numpy import load_file, save_file

from local_engine.scheduler import StepSlice
from tests.support.engine import PROSE, load, logits_of, reference_logits, surprise
from tests.support.tiny_model import write_tiny_model

TOKENS = np.random.default_rng(1).integers(0, 256, 150).tolist()
SHAPES = {
    "llama": {},
    "odd sizes": {"hidden_size": 104, "intermediate_size": 75, "num_key_value_heads": 4},
    "mistral": {"model_type": "mistral", "sliding_window": 20, "num_key_value_heads": 1},
    "qwen2": {"model_type": "qwen2", "hidden_size": 140, "num_attention_heads": 14},
    "qwen3": {"model_type": "qwen3", "head_dim": 48, "tie_word_embeddings": True},
}
PROCESSORS = {"portable": ("generic", "")}
if "+avx2" in get_host_cpu_features():
    PROCESSORS["AVX2"] = ("haswell", "+avx2,+fma,+f16c")


@pytest.mark.parametrize("shape", SHAPES)
def test_each_architecture_matches_the_reference_however_it_is_cut_up(tmp_path, shape):
    folder = write_tiny_model(tmp_path / "tiny", **SHAPES[shape])
    decoder = load(folder, threads=3)
    assert os.environ.get("EXPECTED_KERNELS", "") in decoder.runner.description
    ours, reference = logits_of(decoder, TOKENS), reference_logits(decoder, folder, TOKENS)
    assert np.abs(ours - reference).max() < 0.03 * reference.std()

    scattered = [9, 2, 30, 4, 11, 0, 7, 21, 5, 13]
    for runner, is_exact in (
        (decoder.runner, True),
        (load(folder, precision="float32").runner, False),
    ):
        start = 0
        for size in (1, 2, 3, 4, 5, 7, 8, 9, 13, 33, 65):
            [row] = runner.run([StepSlice(TOKENS[start : start + size], start, scattered, True)])
            start += size
            if is_exact:
                assert (row == ours[start - 1]).all()
            else:
                assert row == pytest.approx(reference[start - 1], abs=1e-3)


def test_the_largest_sums_and_keys_do_not_overflow(tmp_path):
    """Every weight and input is at its limit, with one sign, over 4,096 inputs."""
    folder = write_tiny_model(tmp_path / "tiny", intermediate_size=4096)
    weights = load_file(folder / "model.safetensors")
    weights = {name: np.ones_like(each) for name, each in weights.items()}
    weights["model.layers.1.self_attn.k_proj.weight"] *= 1e5
    weights["model.layers.1.self_attn.q_proj.weight"] *= 0
    weights["model.layers.1.mlp.down_proj.weight"] *= -0.5
    save_file(weights, folder / "model.safetensors")
    decoder = load(folder)
    reference = reference_logits(decoder, folder, TOKENS[:20])
    assert logits_of(decoder, TOKENS[:20]) == pytest.approx(reference, rel=0.01)


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_kernels_for_older_processors_pass_the_same_tests(name):
    processor, features = PROCESSORS[name]
    told = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features, "EXPECTED_KERNELS": name}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "architecture or overflow"]
    run = subprocess.run(
        [*command, "--basetemp", "inner", "--noconftest"],
        env=os.environ | told,
        capture_output=True,
        text=True,
    )
    assert "6 passed" in run.stdout, run.stdout


def test_the_real_models_perplexity_is_within_one_percent_of_float32(real, model_folder):
    tokens = list(real.chat.tokenizer.encode(" ".join(PROSE.split())).ids[:300])
    ours, reference = logits_of(real, tokens), reference_logits(real, model_folder, tokens)
    ratio = np.exp(surprise(ours, tokens).mean() - surprise(reference, tokens).mean())
    assert ratio == pytest.approx(1, abs=0.01)
