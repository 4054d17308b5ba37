"""A pytest plugin that sets up a machine without a usable GPU. It has to run before anything imports Triton."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton's interpreter runs the GPU kernels
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # engines start on the CPU, even beside a GPU that torch cannot use
