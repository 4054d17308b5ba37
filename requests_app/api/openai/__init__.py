"""OpenAI's routes: chat, completions, responses and models, and vLLM's tokenizing routes."""
