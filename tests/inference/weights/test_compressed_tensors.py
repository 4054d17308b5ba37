"""Reins reads what the compressed-tensors package writes, as that package does."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.inference.rigs import small_source
from tests.inference.weights.folders import configure, joined, read_all, rewrite

pytestmark = pytest.mark.slow  # importing the package takes seconds
UP = "model.layers.0.mlp.up_proj"
GROUPS = {"strategy": "group", "group_size": 32}


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("pack-quantized", {"num_bits": 4, **GROUPS}),
        ("pack-quantized", {"num_bits": 4, "symmetric": False, **GROUPS}),
        ("pack-quantized", {"num_bits": 8, "symmetric": False, **GROUPS}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "tensor"}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]}),
        ("mxfp4-pack-quantized", {"num_bits": 4, "type": "float", "scale_dtype": torch.uint8, **GROUPS}),
    ],
)
def test_the_makers_own_files_mean_the_same(tmp_path, layout, weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    small_source().save_pretrained(tmp_path)
    weight = load_file(tmp_path / "model.safetensors")[f"{UP}.weight"].clone()
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    height, width = {"group": (1, 32), "channel": (1, 64), "block": (32, 32), "tensor": (96, 64)}[weights["strategy"]]
    blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales, zeros = calculate_qparams(blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3)), scheme.weights)
    if weights["strategy"] == "tensor":
        scales, zeros = scales.flatten(), zeros.flatten()
    maker = BaseCompressor.get_value_from_registry(layout)
    fields = maker.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    stored = {f"{UP}.{name}": each.contiguous() for name, each in fields.items()}
    rewrite(tmp_path, lambda name: None if name == f"{UP}.weight" else name, stored)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, quantization_status="compressed")
    configure(tmp_path, quantization_config=json.loads(json.dumps(config.to_dict())))

    found, expected = joined(read_all(tmp_path)[f"{UP}.weight"])[0], maker.decompress(fields, scheme)["weight"].float()
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    assert (found - weight).norm() < 0.2 * weight.norm()
