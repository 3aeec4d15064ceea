"""Wire formats. Nothing here does I/O."""
