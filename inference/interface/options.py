from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
DTYPES = ("auto", "float32", "bfloat16", "float16")
QUANTIZATIONS = ("int8", "int4", "fp8")


@dataclass(frozen=True)
class EngineOptions:
    """What an operator can choose about an engine. None means: work it out from the model and the device."""

    model: str = DEFAULT_MODEL
    served_model_name: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    max_model_len: int | None = None
    max_sequences: int | None = None
    kv_cache_tokens: int | None = None
    step_tokens: int | None = None
    fused: bool = True  # False forces the general path
    trust_remote_code: bool = False
    upstream: str | None = None
    upstream_key: str = field(default="", repr=False)
    stall_seconds: float = 60  # how long the stream of an upstream that takes token ids may be silent
    revision: str | None = None  # a branch, tag or commit on the hub. None is `main`
    commit: str | None = None  # what an earlier start resolved `revision` to
    chat_template: str | None = None  # the template itself, in place of the model's
    response_format: str | None = None
    quantize: str | None = None  # one of QUANTIZATIONS
    speculate: str = "auto"  # or "off"
    logprobs_mode: str = "raw"  # or "processed"
    loras: tuple[tuple[str, str], ...] = ()  # the name and the path of each adapter to load at the start
    task: str | None = None  # one of TASKS
    gpu_memory_share: float | None = None
    upstream_api: str = "completions"  # or "chat"
    upstream_model: str | None = None
    upstream_timeout: float = 600  # how long a call may go without output
    upstream_wait: float = 90  # how long a request may be put off. It outlasts a limit for one minute
    extra_body: dict[str, Any] | None = field(default=None, hash=False)  # fields for every call to the upstream
    upstream_rank: int = 0  # it stands by while an upstream of the model with a lower rank is well

    @property
    def forwards(self) -> bool:
        """Whether texts go to an upstream as they are. `model` is then only a name."""
        return self.upstream_api == "chat"

    @property
    def speculates(self) -> bool:
        return self.speculate != "off"

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """These go into each request as it is admitted, so that it means the same to an engine with other flags."""
        mode = None if self.upstream else self.logprobs_mode
        return {} if mode == "raw" else {"logprobs_mode": mode}

    @property
    def is_local(self) -> bool:
        """Whether the model is a folder or a file, and not on the hub."""
        return not self.forwards and Path(self.model).expanduser().exists()

    @property
    def is_gguf(self) -> bool:
        """Whether the model is a file, or REPO:TYPE."""
        if self.is_local:
            return Path(self.model).expanduser().is_file()
        return not self.forwards and (":" in self.model or self.model.endswith(".gguf"))

    @property
    def name(self) -> str:
        """What clients call the model."""
        folder = Path(self.model).expanduser()
        if self.served_model_name:
            return self.served_model_name
        if not self.is_local:
            return self.model
        return folder.resolve().name if folder.name in ("", "..") else folder.name
