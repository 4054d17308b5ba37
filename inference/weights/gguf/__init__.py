"""GGUF, llama.cpp's format, in which one file holds a model's configuration, tokenizer, template and weights.

`locating` finds the files, `file` reads their structure, and `blocks` decodes a quantized tensor. The others translate
into transformers' terms, for `model`: `architectures` and `settings` the configuration, `layout` the tensors, and
`tokenizer` and `end_tokens` the vocabulary.
"""
