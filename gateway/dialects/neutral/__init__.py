"""The one form that every dialect reads into and writes from: a conversation, and its events."""
