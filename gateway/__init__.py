"""Tallygate: an LLM gateway that governs cost."""
