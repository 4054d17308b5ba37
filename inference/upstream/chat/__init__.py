"""The engine backend that forwards texts to any OpenAI-compatible server. It needs no tokenizer."""
