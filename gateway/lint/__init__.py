"""The prefix lint at work on live calls: its queue, what replicas share, and what is stored."""
