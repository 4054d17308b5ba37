"""What the kernels need to know of the GPU, and how they overlap their launches."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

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
        found = torch.cuda.get_device_properties(device)
        return cls((found.major, found.minor), found.shared_memory_per_block_optin, found.multi_processor_count)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def is_large(self) -> bool:
        """Whether it is a data centre's card, with shared memory for larger tiles."""
        return self.shared_bytes >= LARGE_SHARED_BYTES

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start before the previous one has ended (programmatic dependent launch)."""
        return self.capability >= (9, 0)

    @property
    def launch(self) -> dict[str, Any]:
        """The arguments for a kernel that calls `wait_for_inputs`."""
        return {"OVERLAPS": self.overlaps, "launch_pdl": self.overlaps}


@triton.jit
def wait_for_inputs(OVERLAPS: tl.constexpr) -> None:
    """Every program calls this before it returns, writes anything, or reads what an earlier kernel wrote."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
