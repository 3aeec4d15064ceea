"""The request pipeline and its phases. Start at `pipeline.py`."""
