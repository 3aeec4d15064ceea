"""What is known about models: limits, dated prices, and how to count their tokens."""
