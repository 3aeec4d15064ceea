"""What a call would cost and how long it would take, before it is made."""
