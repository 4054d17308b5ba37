"""What the kernels need to know of the GPU."""

from dataclasses import dataclass
from typing import Any

import torch

LARGE_SHARED_BYTES = 160 * 1024


@dataclass(frozen=True)
class Card:
    """The defaults suit Triton's interpreter."""

    capability: tuple[int, int] = (8, 6)
    shared_bytes: int = 99 * 1024  # the most that one program may use
    multiprocessors: int = 3

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls()
        found: Any = torch.cuda.get_device_properties(device)
        return cls((found.major, found.minor), found.shared_memory_per_block_optin, found.multi_processor_count)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def is_large(self) -> bool:
        """Whether it is a data centre's card, with shared memory for larger tiles."""
        return self.shared_bytes >= LARGE_SHARED_BYTES
