"""Tests of the GPU's code run on a GPU if there is one, and otherwise on the CPU, in Triton's interpreter."""

import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
needs_a_gpu = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")
slow_without_a_gpu = needs_a_gpu if ON_GPU else pytest.mark.slow  # the first does nothing there
