"""/v1/embeddings as OpenAI has it, and /v1/rerank as Cohere and Jina have it."""
