"""What `reins serve` does: it starts the processes, restarts them, and prints the welcome text."""
