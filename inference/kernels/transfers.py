"""Copies to and from the device that do not make the host wait for the work that is queued there."""

import torch
from numpy import ndarray
from torch import Tensor


def upload(array: ndarray, device: torch.device, into: Tensor | None = None) -> Tensor:
    """With `into`, the result is the start of that tensor."""
    host = torch.from_numpy(array)
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True) if into is None else into[: len(host)].copy_(host, non_blocking=True)


class Download:
    def __init__(self, tensor: Tensor) -> None:
        self._host, self._copied = tensor, None
        if tensor.is_cuda:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
            self._copied = torch.cuda.Event()
            self._copied.record()

    def wait(self) -> list[int]:
        """Waits for the copy, and not for what has been queued since."""
        if self._copied:
            self._copied.synchronize()
        return self._host.tolist()
