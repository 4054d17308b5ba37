"""A pytest plugin that sets up a machine without a usable GPU. It has to run before anything imports Triton."""

import os
from importlib.metadata import version


def has_usable_gpu():
    if version("torch").endswith("+cpu"):  # this saves every pytest process the seconds that importing torch takes
        return False
    import torch

    return torch.cuda.is_available()


if not has_usable_gpu():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton's interpreter runs the GPU kernels
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # engines start on the CPU, even beside a GPU that torch cannot use
