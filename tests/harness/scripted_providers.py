"""A loopback server for each hosted provider, with the fields that its client sends and the shapes that it reads.

Each has the same model. It thinks, calls the first tool, and answers once it has the result. Each refuses what the
real one refuses, in the real one's words, and keeps a bill.
"""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.harness.scripted_upstream import KEY

MODEL, THOUGHT, ARGUMENTS, ANSWER, SIGNATURE = "m", "I need the weather.", '{"city": "Oslo"}', "It is cold.", "c2lnbmVk"
COMMON = {"model", "messages", "stream", "tools", "tool_choice", "temperature", "top_p", "stop", "max_tokens"}
COMMON |= {"response_format", "parallel_tool_calls", "frequency_penalty", "presence_penalty", "n"}
OPENAI = COMMON | {"stream_options", "seed", "user", "logprobs", "top_logprobs", "reasoning_effort", "store"}
OPENAI |= {"max_completion_tokens", "service_tier"}
TURN = {"role", "content", "name", "tool_calls", "tool_call_id"}


class Bill(NamedTuple):
    prompt: int
    cached: int
    completion: int  # with the reasoning
    reasoning: int


class Refusal(Exception):
    """Its arguments are the status and the body."""


class Provider(ThreadingHTTPServer):
    """OpenAI, with a reasoning model. The others say how they differ."""

    name, base, query, owner = "OpenAI", "/v1", "", "system"
    fields = OPENAI | {"prompt_cache_key", "safety_identifier"}  # None if it ignores what it does not know
    turn_fields = None
    efforts = ("none", "low", "medium", "high")
    thought_field = None  # where its deltas have the thinking, if it shows any
    caches, usage_is_optional = True, True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}{self.base}{self.query}"
        self.bodies, self.refusals, self.bills = [], [], []  # the bodies are those that it has answered
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def is_authorized(self, path, headers):
        return headers["Authorization"] == f"Bearer {KEY}"

    def get(self, path):
        if path == f"{self.base}/models{self.query}":
            return {"data": [{"id": MODEL, "owned_by": self.owner}]}
        return None

    def post(self, path, body):
        if path != f"{self.base}/chat/completions{self.query}":
            return None
        if self.fields and (unknown := sorted(body.keys() - self.fields)):
            self.refuse_field(unknown)
        for place, message in enumerate(body["messages"]):
            if self.turn_fields and (unknown := sorted(message.keys() - self.turn_fields)):
                self.refuse_in_turn(place, message["role"], unknown[0])
        if self.efforts and body.get("reasoning_effort", self.efforts[0]) not in self.efforts:
            self.refuse_effort(body["reasoning_effort"])
        turns = [each for each in body["messages"] if each.get("tool_calls")]
        results = [each["tool_call_id"] for each in body["messages"] if each["role"] == "tool"]
        if not body["messages"] or results != [call["id"] for each in turns for call in each["tool_calls"]]:
            self.refuse("Each tool call must be followed by its result.")
        self.check(body, turns)
        thinks, calls = self.thinks(body), bool(body.get("tools")) and not turns
        self.bodies.append(body)
        prompt = 100 + len(json.dumps(body["messages"])) // 4
        self.bills.append(bill := Bill(prompt, 64 * (self.caches and bool(turns)), 3 + 900 * thinks, 900 * thinks))
        deltas = [*(self.thinking() if thinks else ()), *(self.call(body) if calls else [{"content": ANSWER}])]
        return self.chunks(body, deltas, "tool_calls" if calls else "stop", bill)

    def check(self, body, turns):
        if self.name in ("OpenAI", "Azure") and "max_tokens" in body:
            message = "Unsupported parameter: 'max_tokens' is not supported with this model."
            self.refuse(f"{message} Use 'max_completion_tokens' instead.", "max_tokens")

    def thinks(self, body):
        return body.get("reasoning_effort") != "none"

    def refuse(self, message, param=None):
        raise Refusal(400, {"error": {"message": message, "type": "invalid_request_error", "param": param}})

    def refuse_field(self, names):
        self.refuse(f"Unknown parameter: '{names[0]}'.", names[0])

    def refuse_effort(self, value):
        self.refuse(f"Unsupported value: 'reasoning_effort' does not support '{value}' with this model.")

    def thinking(self):
        return [{self.thought_field: part} for part in (THOUGHT[:6], THOUGHT[6:]) if self.thought_field]

    def call(self, body, start=""):
        name = body["tools"][0]["function"]["name"]
        first = {"index": 0, "id": "call_0", "type": "function", "function": {"name": name, "arguments": start}}
        rest = [{"index": 0, "function": {"arguments": part}} for part in (ARGUMENTS[:5], ARGUMENTS[5:])]
        return [{"tool_calls": [each]} for each in (first, *rest)]

    def whole_call(self, body):
        return {"type": "function", "function": {"name": body["tools"][0]["function"]["name"], "arguments": ARGUMENTS}}

    def usage(self, bill):
        details = {"prompt_tokens_details": {"cached_tokens": bill.cached}}
        return totals(bill) | details | {"completion_tokens_details": {"reasoning_tokens": bill.reasoning}}

    def chunks(self, body, deltas, reason, bill):
        chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
        if body.get("stream_options", {}).get("include_usage") or not self.usage_is_optional:
            self.report(chunks, self.usage(bill))
        return chunks

    def report(self, chunks, usage):
        chunks.append({"choices": [], "usage": usage})


def totals(bill):
    return {
        "prompt_tokens": bill.prompt,
        "completion_tokens": bill.completion,
        "total_tokens": bill.prompt + bill.completion,
    }


class Azure(Provider):
    name, base, query = "Azure", "/openai/deployments/m", "?api-version=2025-04-01-preview"
    fields = OPENAI - {"stream_options"}  # as its Foundry models do
    usage_is_optional = False

    def is_authorized(self, path, headers):
        return headers["api-key"] == KEY

    def get(self, path):
        return None

    def refuse_field(self, names):
        message = f"Extra parameters {names} are not allowed when extra-parameters is not set or set to be 'error'."
        raise Refusal(400, {"detail": message})

    def chunks(self, *given):
        return [{"choices": [], "prompt_filter_results": [{"prompt_index": 0}]}, *super().chunks(*given)]


class XAi(Provider):
    name, owner, thought_field, efforts = "xAI", "xai", "reasoning_content", ("none", "low", "high")
    fields = None

    def refuse_effort(self, value):
        raise Refusal(400, {"code": "Client specified an invalid argument", "error": "Invalid reasoning effort."})

    def usage(self, bill):
        return super().usage(bill) | {"completion_tokens": bill.completion - bill.reasoning}


class DeepSeek(Provider):
    name, base, owner, thought_field = "DeepSeek", "", "deepseek", "reasoning_content"
    fields, efforts = None, ("low", "medium", "high", "max")
    missing = "The reasoning_content in the thinking mode must be passed back to the API."

    def thinks(self, body):
        return body.get("thinking", {}).get("type") != "disabled"

    def check(self, body, turns):
        if self.thinks(body) and not all(each.get("reasoning_content") for each in turns):
            self.refuse(self.missing)

    def refuse_effort(self, value):
        self.refuse(f"Failed to deserialize the JSON body: reasoning_effort: unknown variant `{value}`")

    def usage(self, bill):
        counts = {"prompt_cache_hit_tokens": bill.cached, "prompt_cache_miss_tokens": bill.prompt - bill.cached}
        return totals(bill) | counts | {"completion_tokens_details": {"reasoning_tokens": bill.reasoning}}


class Moonshot(DeepSeek):
    name, base, owner, efforts, usage_is_optional = "Moonshot", "/v1", "moonshot", None, False
    missing = "thinking is enabled but reasoning_content is missing in assistant tool call message at index 1"

    def usage(self, bill):
        return totals(bill) | {"cached_tokens": bill.cached}

    def report(self, chunks, usage):
        chunks[-1]["choices"][0]["usage"] = usage


class OpenRouter(Provider):
    name, base, fields, efforts, usage_is_optional = "OpenRouter", "/api/v1", None, None, False

    def thinks(self, body):
        return super().thinks(body) and body.get("reasoning", {}).get("enabled", True)

    def thinking(self):
        detail = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
        parts = [
            {"reasoning": each, "reasoning_details": [detail | {"text": each}]} for each in (THOUGHT[:6], THOUGHT[6:])
        ]
        return [*parts, {"reasoning_details": [detail | {"signature": SIGNATURE}]}]

    def check(self, body, turns):
        details = [(d.get("text"), d.get("signature")) for each in turns for d in each.get("reasoning_details", ())]
        if self.thinks(body) and details != [(THOUGHT, SIGNATURE)] * len(turns):
            raw = '{"error":{"message":"messages.1.content.0: Invalid `signature` in `thinking` block"}}'
            raise Refusal(400, {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}})

    def chunks(self, *given):
        return [b": OPENROUTER PROCESSING\n\n", *(each | {"provider": "Anthropic"} for each in super().chunks(*given))]


class Gemini(Provider):
    name, base, owner = "Gemini", "/v1beta/openai", "google"
    fields = OPENAI - {"store", "seed", "service_tier"} | {"extra_body"}

    def refuse(self, message, param=None):
        raise Refusal(400, [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}])

    def refuse_field(self, names):
        self.refuse("\n".join(f'Invalid JSON payload received. Unknown name "{n}": Cannot find field.' for n in names))

    def call(self, body):
        signed = {"id": "function-call-1", "extra_content": {"google": {"thought_signature": SIGNATURE}}}
        return [{"tool_calls": [self.whole_call(body) | signed]}]

    def check(self, body, turns):
        for turn in turns:
            signature = turn["tool_calls"][0].get("extra_content", {}).get("google", {}).get("thought_signature")
            if signature not in (SIGNATURE, "skip_thought_signature_validator"):
                self.refuse("Function call is missing a thought_signature in functionCall parts.")

    def usage(self, bill):
        counts = totals(bill) | {"completion_tokens": bill.completion - bill.reasoning}
        return counts | {"prompt_tokens_details": {"cached_tokens": bill.cached}}

    def chunks(self, body, deltas, reason, bill):
        return super().chunks(body, deltas, "STOP", bill)


class Mistral(Provider):
    name, owner, efforts, usage_is_optional = "Mistral", "mistralai", ("none", "high"), False
    fields = COMMON | {"random_seed", "reasoning_effort", "prompt_cache_key", "prompt_mode", "service_tier"}
    turn_fields = TURN | {"prefix"}

    def refuse_at(self, *places):
        entry = {"type": "extra_forbidden", "msg": "Extra inputs are not permitted", "input": "reasoning, thinking"}
        detail = [entry | {"loc": ["body", *place]} for place in places]
        raise Refusal(422, {"object": "error", "message": {"detail": detail}, "type": "invalid_request_error"})

    def refuse_field(self, names):
        self.refuse_at(*([name] for name in names))

    def refuse_in_turn(self, place, role, name):
        self.refuse_at(["messages", place, role, name])

    def refuse_effort(self, value):
        self.refuse(f"reasoning_effort {value} is not supported for this model, supported values: ['high', 'none']")

    def check(self, body, turns):
        for call in (call for each in turns for call in each["tool_calls"]):
            if not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
                self.refuse(f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9.")

    def thinking(self):
        parts = ({"type": "text", "text": each} for each in (THOUGHT[:6], THOUGHT[6:]))
        return [{"content": [{"type": "thinking", "thinking": [part]}]} for part in parts]

    def call(self, body):
        return [{"tool_calls": [self.whole_call(body) | {"id": "D681PevKs", "index": 0}]}]

    def usage(self, bill):
        return totals(bill) | {"prompt_tokens_details": {"cached_tokens": bill.cached}}

    def report(self, chunks, usage):
        chunks[-1]["usage"] = usage


class Groq(Provider):
    name, base, thought_field, efforts = "Groq", "/openai/v1", "reasoning", ("none", "default")
    fields, turn_fields = OPENAI | {"reasoning_format", "include_reasoning"}, TURN | {"reasoning"}
    usage_is_optional = False

    def refuse_field(self, names):
        self.refuse(f"property '{names[0]}' is unsupported")

    def refuse_in_turn(self, place, role, name):
        where = f"'messages.{place}' : "
        self.refuse(
            f"{where}for 'role:{role}' the following must be satisfied[({where}property '{name}' is unsupported)]"
        )

    def refuse_effort(self, value):
        self.refuse("`reasoning_effort` must be one of `none` or `default`")

    def report(self, chunks, usage):
        chunks[-1]["x_groq"] = {"id": "req_1", "usage": usage | {"queue_time": 0.02}}


class Cerebras(Provider):
    name, thought_field, usage_is_optional = "Cerebras", "reasoning", False
    fields, turn_fields = OPENAI - {"store"} | {"prompt_cache_key", "disable_reasoning"}, TURN | {"reasoning"}

    def refuse(self, message, param=None):
        raise Refusal(400, {"message": message, "type": "invalid_request_error", "param": "validation_error"})

    def refuse_field(self, names):
        self.refuse("\n".join(f"{name}: property '{name}' is unsupported" for name in names))

    def refuse_in_turn(self, place, role, name):
        self.refuse_field([f"messages.{place}.{role}.{name}"])

    def report(self, chunks, usage):
        chunks[-1] |= {"usage": usage, "time_info": {"prompt_time": 0.01}}


class Anthropic(Provider):
    """Its chat API hides the thinking, ignores `reasoning_effort`, and has no cache."""

    name, fields, efforts, caches = "Anthropic", None, None, False

    def is_authorized(self, path, headers):
        if path.endswith("/models"):
            return headers["x-api-key"] == KEY and "anthropic-version" in headers
        return super().is_authorized(path, headers)

    def thinks(self, body):
        return body.get("thinking", {}).get("type") == "enabled"

    def check(self, body, turns):
        if self.thinks(body) and body["thinking"].get("budget_tokens", 0) < 1024:
            self.refuse("thinking.enabled.budget_tokens: Field required")
        if self.thinks(body) and body["thinking"]["budget_tokens"] >= body.get("max_tokens", 64_000):
            self.refuse("`max_tokens` must be greater than `thinking.budget_tokens`.")
        if self.thinks(body) and body.get("temperature", 1) != 1:
            self.refuse("`temperature` may only be set to 1 when thinking is enabled.")

    def usage(self, bill):
        return totals(bill)


class Databricks(Anthropic):
    """With Claude, whose signed thinking must come back."""

    name, base, fields, turn_fields = "Databricks", "/serving-endpoints", COMMON | {"thinking"}, TURN
    usage_is_optional, caches = False, True
    is_authorized, get = Provider.is_authorized, Azure.get

    def refuse(self, message, param=None):
        raise Refusal(400, {"error_code": "BAD_REQUEST", "message": message})

    def refuse_field(self, names):
        self.refuse(f'Bad request: json: unknown field "{names[0]}"')

    def refuse_in_turn(self, place, role, name):
        self.refuse(f"messages.{place}.{name}: Extra inputs are not permitted")

    def part(self, text, signature):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text, "signature": signature}]}

    def thinking(self):
        return [{"content": [self.part(*each)]} for each in ((THOUGHT[:6], ""), (THOUGHT[6:], ""), ("", SIGNATURE))]

    def call(self, body):
        return super().call(body, start="{}")

    def check(self, body, turns):
        super().check(body, turns)
        if self.thinks(body) and any((each["content"] or [None])[0] != self.part(THOUGHT, SIGNATURE) for each in turns):
            self.refuse("messages.1.content.0: Invalid `signature` in `thinking` block")

    def usage(self, bill):
        return totals(bill) | {"cache_read_input_tokens": bill.cached, "cache_creation_input_tokens": 0}


class Ollama(Provider):
    """Its own routes, with a context of 4,096 words. Unless it is told not to, it cuts a prompt to fit."""

    name, owner, caches = "Ollama", "library", False

    def get(self, path):
        return {"/api/version": {"version": "0.24.0"}, "/api/tags": {"models": []}}.get(path) or super().get(path)

    def thinks(self, body):
        return bool(body.get("think", True))

    def post(self, path, body):
        if path not in ("/api/chat", "/api/embed"):
            return None
        texts = body.get("input") or [" ".join(each["content"] for each in body["messages"])]
        if max(len(text.split()) for text in texts) > 4096 and body.get("truncate", True) is False:
            raise Refusal(400, {"error": "the input length exceeds the context length"})
        self.bodies.append(body)
        if path == "/api/embed":
            self.bills.append(Bill(7 * len(texts), 0, 0, 0))
            return {"embeddings": [[0.6, 0.8]] * len(texts), "prompt_eval_count": 7 * len(texts)}
        calls = [call for each in body["messages"] for call in each.get("tool_calls", ())]
        if not all(isinstance(call["function"]["arguments"], dict) for call in calls):
            raise Refusal(400, {"error": "json: cannot unmarshal string into Go struct field"})
        thinks, said = self.thinks(body), {"content": ANSWER}
        if body.get("tools") and not calls:
            function = {"index": 0, "name": body["tools"][0]["function"]["name"], "arguments": json.loads(ARGUMENTS)}
            said = {"tool_calls": [{"id": "call_x", "function": function}]}
        self.bills.append(bill := Bill(21 + len(body["messages"]), 0, 3 + 900 * thinks, 900 * thinks))
        lines = [
            {"message": {"content": ""} | each, "done": False} for each in [{"thinking": THOUGHT}] * thinks + [said]
        ]
        counts = {"prompt_eval_count": bill.prompt, "eval_count": bill.completion}
        return "".join(f"{json.dumps(each)}\n" for each in [*lines, {"done": True, "done_reason": "stop"} | counts])


class Voyage(Provider):
    """It has no chat, and lists no models. Unless it is told not to, it cuts an input to fit."""

    name, get = "Voyage", Azure.get

    def post(self, path, body):
        known = {"/v1/embeddings": {"input", "input_type", "output_dimension"}, "/v1/rerank": {"query", "documents"}}
        if path not in known:
            return None
        if unknown := body.keys() - known[path] - {"model", "truncation"}:
            raise Refusal(400, {"detail": f"Argument '{min(unknown)}' is not supported by our API"})
        texts = body.get("input") or body["documents"]
        if max(len(text.split()) for text in texts) > 100 and body.get("truncation", True) is False:
            raise Refusal(400, {"detail": "The example at index 0 does not fit into the model's context window."})
        self.bodies.append(body)
        self.bills.append(Bill(7 * len(texts), 0, 0, 0))
        data = [{"index": index, "embedding": [1] * body.get("output_dimension", 4)} for index in range(len(texts))]
        if "query" in body:
            data = [{"index": index, "relevance_score": index / 8} for index in reversed(range(len(texts)))]
        return {"object": "list", "data": data, "usage": {"total_tokens": 7 * len(texts)}}


CHAT_PROVIDERS = (Provider, Azure, XAi, DeepSeek, Moonshot, OpenRouter, Gemini, Mistral, Groq, Cerebras)
CHAT_PROVIDERS += (Anthropic, Databricks, Ollama)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(lambda: self.server.get(self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(lambda: self.server.post(self.path, body))

    def answer(self, make_reply):
        if not self.server.is_authorized(self.path, self.headers):
            return self.send(401, {"error": {"message": "Invalid bearer token", "type": "authentication_error"}})
        try:
            reply = make_reply()
        except Refusal as refusal:
            self.server.refusals.append(refusal.args[1])
            return self.send(*refusal.args)
        if isinstance(reply, str):
            return self.send(200, reply.encode(), "application/x-ndjson")
        if isinstance(reply, list):
            events = (each if isinstance(each, bytes) else f"data: {json.dumps(each)}\n\n".encode() for each in reply)
            return self.send(200, b"".join(events) + b"data: [DONE]\n\n", "text/event-stream")
        return self.send(200 if reply else 404, reply or {"error": {"message": "Not found"}})

    def send(self, status, reply, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *given):
        pass
