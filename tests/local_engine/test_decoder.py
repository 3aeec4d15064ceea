"""The model, its KV cache, and the text that comes out."""

import json
import subprocess
import sys

import numpy as np
import pytest

from local_engine.chat import ConversationError
from local_engine.checkpoint import CheckpointError
from local_engine.decoder import PREFILL_CHUNK, Decoder
from local_engine.kv_cache import KVCache
from local_engine.protocol import Finished, Generate, Sampling, Text, Turn
from local_engine.text_stream import TextStream
from tests.support.tiny_model import write_tiny_model

GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def real(model_folder):
    return Decoder(str(model_folder))


def uncached_logits(decoder, tokens):
    model = decoder.model
    return model.logits(model.forward(tokens, KVCache(model.architecture))[-1])


def answer(decoder, job):
    *news, end = filter(None, decoder.generate(job))
    assert all(isinstance(each, Text) for each in news)
    return "".join(each.text for each in news), end


def test_decoding_with_the_cache_equals_decoding_without_it(real):
    prompt = real.chat.encode([Turn("user", "Tell me a story about a lighthouse.")])
    cache, tokens, unread, worst = KVCache(real.model.architecture), list(prompt), prompt, 0
    for _ in range(24):
        cached = real.model.logits(real.model.forward(unread, cache)[-1])
        uncached = uncached_logits(real, tokens)
        worst = max(worst, np.abs(cached - uncached).max())
        assert cached.argmax() == uncached.argmax()
        tokens += (unread := [int(uncached.argmax())])
    print(f"The logits differ by {worst:.1e} at most.")
    assert worst < 1e-3
    text, end = answer(real, Generate(1, prompt, 24, GREEDY))
    assert (text, end) == (real.chat.tokenizer.decode(tokens[-24:]), Finished(1, "length", 24))


@pytest.mark.parametrize("length", [1, PREFILL_CHUNK, 2 * PREFILL_CHUNK + 1])
@pytest.mark.parametrize("settings", [{}, {"model_type": "mistral", "sliding_window": 20}])
def test_a_prompt_read_in_chunks_gives_the_same_answer(tmp_path, length, settings):
    decoder = Decoder(str(write_tiny_model(tmp_path / "tiny", **settings)))
    tokens = np.random.default_rng(length).integers(0, 128, length).tolist()
    text, _ = answer(decoder, Generate(1, tokens.copy(), 10, GREEDY))
    for _ in range(10):
        tokens.append(int(uncached_logits(decoder, tokens).argmax()))
    assert text == bytes(tokens[-10:]).decode()


def test_the_prompt_follows_the_models_chat_template(real):
    prompt = real.chat.encode([Turn("system", "Be brief."), Turn("user", "Hi")], prefill="Well")
    assert real.chat.tokenizer.decode(prompt, skip_special_tokens=False) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\nWell"
    )


def test_a_template_cannot_leave_its_sandbox(tmp_path):
    escape = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    decoder = Decoder(str(write_tiny_model(tmp_path / "tiny", template=escape)))
    with pytest.raises(ConversationError, match="unsafe"):
        decoder.chat.encode([Turn("user", "Hi")])


def streamed(decoder, text, stop=()):
    tokenizer = decoder.chat.tokenizer
    stream, pieces = TextStream(tokenizer, [1], stop), []
    for token in tokenizer.encode(text).ids:
        if stream.stopped_by is None:
            pieces.append(stream.push(token))
    return [*pieces, stream.flush()], stream.stopped_by


def test_streaming_never_splits_a_character(real):
    text = "Grüße 🙂👩‍🔬 世界 ☃"
    pieces, _ = streamed(real, text)
    assert "" in pieces[:-1]  # Some characters did span tokens.
    assert "".join(pieces) == text


@pytest.mark.parametrize(
    ("stop", "shown", "stopped_by"),
    [
        (["two th"], "one ", "two th"),
        (["four", "wo"], "one t", "wo"),
        (["two four", ""], "one two three four", None),
        (["four five"], "one two three four", None),
    ],
)
def test_no_part_of_a_stop_sequence_is_shown(real, stop, shown, stopped_by):
    pieces, reason = streamed(real, "one two three four", stop)
    assert ("".join(pieces), reason) == (shown, stopped_by)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("config.json", {"model_type": "gpt2"}, "architecture 'gpt2'"),
        ("config.json", {"rope_scaling": {"rope_type": "yarn"}}, "'yarn' RoPE"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantised"),
        ("config.json", {"num_hidden_layers": 3}, "lacks the tensor"),
        ("config.json", {"hidden_size": "wide"}, "config.json"),
        ("tokenizer_config.json", {"chat_template": None}, "no chat template"),
        ("tokenizer.json", None, "no readable tokenizer.json"),
        ("model.safetensors", None, "missing or damaged"),
    ],
)
def test_a_checkpoint_that_cannot_run_says_why(tmp_path, file, content, words):
    path = write_tiny_model(tmp_path / "tiny") / file
    if content is None:
        path.unlink()
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | content))
    with pytest.raises(CheckpointError, match=words):
        Decoder(str(path.parent))


def test_a_model_that_cannot_be_downloaded_says_what_to_check():
    command = [sys.executable, "-m", "local_engine", "nobody/nothing"]  # The hub is off in tests.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        assert "Check the id and the network" in json.loads(engine.stdout.readline())["reason"]
        assert engine.wait() == 0
