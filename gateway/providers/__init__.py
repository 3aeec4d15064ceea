"""Endpoints and credentials. A provider sends a call, and hands back the bytes of its reply."""
