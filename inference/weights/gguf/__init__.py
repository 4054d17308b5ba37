"""GGUF, llama.cpp's format, in which one file holds a model's configuration, tokenizer, template and weights.

`locating` finds the files, `file` reads their structure, and `blocks` decodes a quantized tensor. `model` and
`tokenizer` translate the rest into transformers' terms.
"""
