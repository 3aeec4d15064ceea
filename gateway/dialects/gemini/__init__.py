"""Gemini, at Google and on Vertex AI."""
