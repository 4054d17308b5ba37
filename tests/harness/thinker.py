"""A tiny GGUF model whose weights are set by hand, so that it thinks, calls a tool, and answers once it has the result.

Each of its tokens is a whole phrase, and follows from the token before. Its one attention head looks evenly at the
whole prompt, and adds a little to the answer's logit if a tool's result is there.
"""

from itertools import pairwise

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from tests.harness.scripted_providers import ANSWER, ARGUMENTS, THOUGHT

WIDTH, HAS_RESULT, IS_RESULT, ANY = 64, 63, 62, 0  # the last three are places in the hidden state
CALL, THINKING = f'\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n', f"\n{THOUGHT}\n"
CONTROL = ["<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
ORDER = ["\n", "<think>", THINKING, "</think>", "\n\n", "<tool_call>", CALL, "</tool_call>", "<|im_end|>"]

JINJA = r"""
{%- if tools %}{{ '<|im_start|>system\n' }}{% for tool in tools %}{{ tool | tojson }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
{%- if message.role == 'tool' %}{{ '<|im_start|>user\n<tool_response>\n' + message.content + '\n</tool_response>' }}
{%- else %}{{ '<|im_start|>' + message.role + '\n' }}
{%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- (call.function.arguments | tojson) + '}\n</tool_call>' }}
{%- endfor %}
{%- endif %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
{%- if enable_thinking is defined and not enable_thinking %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}""".strip()

# The same, as Ollama's templates are written.
GO = """{{ if .Tools }}<|im_start|>system
{{ range .Tools }}{{ . }}{{ end }}<|im_end|>
{{ end }}{{ range .Messages }}{{ if eq .Role "tool" }}<|im_start|>user
<tool_response>
{{ .Content }}
</tool_response>{{ else }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
{{ if and .IsThinkSet (not .Think) }}<think>

</think>

{{ end }}"""


def spelled(text):
    """As a byte-level vocabulary has it."""
    return text if text in CONTROL + MARKERS else text.replace("\n", "Ċ").replace(" ", "Ġ")


def write(path, embeds=False):
    """With `embeds`, it is a model for embeddings."""
    tokens = [*CONTROL, *MARKERS, *map(spelled, ["\n\n", THINKING, CALL, ANSWER]), *sorted(ByteLevel.alphabet())]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    if embeds:
        writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    kinds = dict.fromkeys(CONTROL, gguf.TokenType.CONTROL) | dict.fromkeys(MARKERS, gguf.TokenType.USER_DEFINED)
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges(["Ċ Ċ"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(JINJA)
    for name, tensor in _weights(tokens).items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _weights(tokens):
    def number(text):
        return tokens.index(spelled(text))

    places = np.full(len(tokens), ANY)
    places[[number(text) for text in (*ORDER, ANSWER)]] = range(1, len(ORDER) + 2)
    places[number("<tool_response>")] = IS_RESULT
    head = np.zeros((len(tokens), WIDTH))
    for text, following in [*pairwise(ORDER), (ANSWER, "<|im_end|>")]:
        head[number(following), places[number(text)]] = 1000
    # The answer is 5 behind the call. A result among at most 4,096 tokens gives it from 10 to a few hundred.
    head[number(ANSWER), [places[number("\n\n")], HAS_RESULT]] = 995, 5000
    values, zeros, ones = np.zeros((WIDTH, WIDTH)), np.zeros((WIDTH, WIDTH)), np.ones(WIDTH)
    values[HAS_RESULT, IS_RESULT] = 1
    layer = dict.fromkeys(["attn_q", "attn_k", "ffn_gate", "ffn_up", "ffn_down"], zeros)
    layer |= {"attn_v": values, "attn_output": np.eye(WIDTH), "attn_norm": ones, "ffn_norm": ones}
    outer = {"token_embd": np.eye(WIDTH)[places], "output_norm": ones, "output": head}
    return outer | {f"blk.0.{name}": tensor for name, tensor in layer.items()}
