"""OpenAI's Files and Batches, and the task that runs a batch's lines through the other protocols."""
