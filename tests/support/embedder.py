"""all-MiniLM-L6-v2, as a provider's embeddings route."""

from functools import cache

import numpy as np
from aiohttp import web

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


class Embedder:
    def __init__(self):
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        weights = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        tokenizer.padding = None
        self._tokenizer = tokenizer.compile()
        self.embed = cache(self._embed)

    def _embed(self, text):
        """The mean of its tokens' states at length one, and how many tokens there were."""
        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        mean = self._session.run(None, given)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean), ids.size

    def similarity(self, one, other):
        return float(self.embed(one)[0] @ self.embed(other)[0])

    def reply(self, text):
        vector, tokens = self.embed(text)
        data = [{"object": "embedding", "index": 0, "embedding": vector.tolist()}]
        return web.json_response({"data": data, "usage": {"prompt_tokens": tokens}})
