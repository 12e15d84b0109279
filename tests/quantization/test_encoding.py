"""The encoder, against tensors that ModelOpt wrote and against a search for the nearest code."""

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT
from support.modelopt_exports import FP4, quantize

from nemotron_h_vl.quantization import encoding
from nemotron_h_vl.quantization.encoding import encode

both_formats = pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])


def bits(tensors):
    return {name: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist()) for name, t in tensors.items()}


def decode(tensors):
    if "weight_scale_2" not in tensors:
        return tensors["weight"].float() * tensors["weight_scale"]
    pairs = tensors["weight"].long()
    values = torch.stack([FP4[pairs % 16], FP4[pairs // 16]], dim=2).flatten(1)
    steps = tensors["weight_scale"].float() * tensors["weight_scale_2"]
    return values * steps.repeat_interleave(16, dim=1)


@both_formats
@pytest.mark.parametrize("file", ["modelopt_vectors", "modelopt_edge_cases"])  # ties, zeros and tiny rows, in bfloat16
def test_the_bits_are_modelopts(algorithm, file):
    recorded = load_file(ROOT / "tests" / "data" / f"{file}.safetensors")
    wanted = {name.split(".")[1]: t for name, t in recorded.items() if name.startswith(f"{algorithm}.weight")}
    assert bits(encode(recorded["original"], algorithm)) == bits(wanted)


@both_formats
@pytest.mark.parametrize("seed", range(4))
def test_each_weight_gets_the_nearest_code_in_any_blocks(algorithm, seed, monkeypatch):
    monkeypatch.setattr(encoding, "BLOCK", 48 * seed + 1)
    torch.manual_seed(seed)
    matrix = (torch.randn(48, 11) * torch.randn(11).exp()).T
    original = matrix.clone()
    _, nearest = quantize(matrix, algorithm)
    tensors = encode(matrix, algorithm)
    assert torch.equal(decode(tensors), nearest)
    assert all(tensor.is_contiguous() for tensor in tensors.values())
    assert torch.equal(matrix, original)


@both_formats
def test_a_given_amax_sets_the_scale_and_larger_weights_saturate(algorithm):
    matrix = torch.tensor([[2688.0, -1e6, 448] + [0] * 13])
    decoded = decode(encode(matrix, algorithm, amax=2688))
    assert decoded[0, :2].tolist() == [2688, -2688]


@both_formats
def test_zeros_stay_zeros(algorithm):
    assert not decode(encode(torch.zeros(2, 16), algorithm)).any()


@pytest.mark.parametrize(
    ("matrix", "algorithm", "message"),
    [
        (torch.tensor([[1, torch.nan]]), "FP8", "holds nan"),
        (torch.tensor([[1, -torch.inf] * 8]), "NVFP4", "holds inf"),
        (torch.ones(2, 24), "NVFP4", "multiple of 16 columns, and the matrix has 24"),
        (torch.ones(2, 16), "INT4", "not 'INT4'"),
    ],
)
def test_what_cannot_be_encoded_is_refused(matrix, algorithm, message):
    with pytest.raises(ValueError, match=message):
        encode(matrix, algorithm)
