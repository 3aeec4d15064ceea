"""llama.cpp's part in test_engine.py. It runs in an environment of its own.

Usage: llama_side.py CONFIG_JSON WEIGHTS_FOLDER THREADS
Each line of input has a prompt and a count of tokens to write. Each line of output has the times.
"""

import json
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
}


def convert(config, folder):
    """To Q8_0, with no tokenizer, since both sides are given token ids."""
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    size = config["hidden_size"] // config["num_attention_heads"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(size)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    for file in sorted(folder.glob("*.npy")):
        name, tensor = file.stem, np.load(file)
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        if ".attn_q." in name or ".attn_k." in name:  # It rotates neighbours, not halves.
            pairs = tensor.reshape(-1, 2, size // 2, tensor.shape[1]).swapaxes(1, 2)
            tensor = pairs.reshape(tensor.shape)
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor)
        else:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quants.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(folder / "model.gguf")


def main(config, folder, threads):
    llama_cpp.llama_backend_init()
    path = convert(config, folder).encode()
    model = llama_cpp.llama_model_load_from_file(path, llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = 4096
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    context = llama_cpp.llama_init_from_model(model, settings)

    def pick(tokens):
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert (
            llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(array))) == 0
        )
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        return int(np.ctypeslib.as_array(logits, (config["vocab_size"],)).argmax())

    build = f"{llama_cpp.__version__} {llama_cpp.llama_print_system_info().decode()}"
    print(json.dumps(build), flush=True)
    for line in sys.stdin:
        prompt, count = json.loads(line)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        start = time.perf_counter()
        tokens, first = [pick(prompt)], time.perf_counter()
        while len(tokens) < count:
            tokens.append(pick(tokens[-1:]))
        print(json.dumps([first - start, time.perf_counter() - first, tokens]), flush=True)


main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]), int(sys.argv[3]))
