"""The provider for the built-in engine, which runs in a process of its own."""
