"""A decoder for Llama-family checkpoints. `python -m local_engine MODEL` serves one over pipes."""
