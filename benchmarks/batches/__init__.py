"""What a large batch costs, how fast a batch runs, and what it does to a live call beside it."""
