providers:
  local: {model: HuggingFaceTB/SmolLM2-360M-Instruct, preload: true}
  bigger: {kind: local, model: Qwen/Qwen2.5-1.5B-Instruct, kv_cache: 2GB, threads: 4}
