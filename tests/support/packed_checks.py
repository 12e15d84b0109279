"""Hold the FP8 and NVFP4 kernels to float64. The GPU tests call this; without a GPU it runs as a script.

python -m support.packed_checks {interpret,compile}
"""

import json
import random
import sys
from unittest import mock

import torch
from support import ROOT, expert_checks, triton_without_gpu
from support.convolution_checks import trace
from support.modelopt_exports import FP4, FP8
from torch import nn

from nemotron_h_vl.ops import packed_cuda, packed_torch
from nemotron_h_vl.ops.packed_backends import PackedOps
from nemotron_h_vl.ops.packed_triton import Tiling, decode, multiply
from nemotron_h_vl.quantization.linear import PackedLinear

ALGORITHMS = ("FP8", "NVFP4")
DTYPES = (torch.bfloat16, torch.float16)
EVERY_BYTE = torch.arange(256).byte()
FINITE_E4M3 = EVERY_BYTE[EVERY_BYTE % 128 != 127]
SHAPES_12B = [(22656, 5120), (5120, 10240), (20480, 5120), (5120, 20480), (5120, 5120), (1024, 5120)]


def draw_matrix(algorithm, rows, columns, device):
    """(weight, scale, scale_2), with every finite code as likely as any other."""

    def draw_e4m3(width):
        return FINITE_E4M3[torch.randint(len(FINITE_E4M3), (rows, width))].view(FP8).to(device)

    scalar = torch.tensor(3.1e-4, device=device)
    if algorithm == "FP8":
        return draw_e4m3(columns), scalar, None
    return torch.randint(256, (rows, columns // 2)).byte().to(device), draw_e4m3(columns // 16), scalar


def exact(weight, scale, scale_2):
    if scale_2 is None:
        return weight.float().double() * scale
    codes = torch.stack([weight % 16, weight // 16], dim=-1).flatten(1).long()
    return FP4.to(weight.device).double()[codes] * scale.float().repeat_interleave(16, dim=1) * scale_2


def error(got, x, matrix, roundings=0):
    """Of x @ matrix.T, as a share of what float32 sums and rounding the result allow. NaN if any value is.

    `roundings` is how many times the terms are rounded to the result's dtype, too.
    """
    kind = torch.finfo(got.dtype)
    want = x.double() @ matrix.T
    terms = x.double().abs() @ matrix.abs().T
    least_step = kind.smallest_normal * kind.eps
    allowed = want.abs() * kind.eps / 2 + terms * (1e-5 + roundings * kind.eps / 2) + least_step
    assert got.shape == want.shape
    return ((got - want).abs() / allowed).max().item()


def mismatches_over_every_code(algorithm, dtype, device):
    """A one-hot input picks a column, so each weight has to come out exactly."""
    one = torch.tensor(1.0, device=device)
    if algorithm == "FP8":
        matrix = (FINITE_E4M3.view(FP8)[:, None].expand(-1, 16).to(device), one, None)
    else:  # each code in each place of a group, with each scale
        codes = (torch.arange(16)[:, None] + torch.arange(16)) % 16
        pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).byte().repeat(len(FINITE_E4M3), 1)
        matrix = (pairs.to(device), FINITE_E4M3.repeat_interleave(16).view(FP8)[:, None].to(device), one)
    want = exact(*matrix)
    picked = multiply(torch.eye(16, dtype=dtype, device=device), *matrix, Tiling(rows=128, row_bytes=32))
    return (want != picked.T).sum().item() + (decode(*matrix, dtype) != want).sum().item()


def random_sizes_error(algorithm, dtype, device):
    """Sizes on and off the tiles' edges. The input lies before NaNs, which a read past its end would pick up."""
    sizes = random.Random(0)
    unit = 1 if algorithm == "FP8" else 16
    cases = [(1, 64, 1024, 1024), (16, 128, 1024, 4), (8, 1, unit, 1), (9, 65, 1280 + unit, 8)]
    for _ in range(4):
        columns = unit * sizes.randint(1, 900 // unit)
        cases.append((sizes.randint(1, 16), sizes.randint(1, 150), columns, sizes.randint(1, 9)))
    errors = []
    for tokens, rows, columns, programs in cases:
        matrix = draw_matrix(algorithm, rows, columns, device)
        memory = torch.full((tokens + 300, columns), torch.nan, dtype=dtype, device=device)
        size = sizes.choice([1e-20, 1, 1e20] if dtype == torch.bfloat16 else [1e-3, 1, 1e3])
        x = memory[:tokens].copy_(size * torch.randn(tokens, columns))
        errors.append(error(multiply(x, *matrix, Tiling(programs=programs)), x, exact(*matrix)))
    return torch.tensor(errors).max().item()


def mismatches_with_torchs_decoding(algorithm, dtype, device):
    matrix = draw_matrix(algorithm, 37, 272, device)
    want = packed_torch.product(torch.eye(272, device=device), *matrix).T.to(dtype)
    return (decode(*matrix, dtype) != want).sum().item()


def make_layer(weight, scale, scale_2):
    tensors = {"weight": weight, "weight_scale": scale} | ({} if scale_2 is None else {"weight_scale_2": scale_2})
    columns = weight.shape[1] * (1 if scale_2 is None else 2)
    layer = PackedLinear(nn.Linear(columns, len(weight), bias=False), set(tensors) - {"weight"})
    layer.load_state_dict(tensors)
    return layer.to(weight.device)


def layer_error(algorithm, dtype, device):
    """Forward and backward, on both sides of the most tokens that `multiply` takes, for a strided input."""
    matrix = draw_matrix(algorithm, 40, 48, device)
    layer = make_layer(*matrix)
    errors = []
    for batch, length, roundings in ((1, 1, 0), (2, 8, 0), (1, 17, 1)):
        x = torch.randn(batch, length, 96).to(device, dtype)[..., ::2].requires_grad_()
        y = layer(x).mul_(1)  # a caller may change the result in place
        gradient = torch.randn_like(y)
        y.backward(gradient)
        assert y.dtype == dtype
        errors.append(error(y, x, exact(*matrix), roundings))
        errors.append(error(x.grad, gradient, exact(*matrix).T, roundings=1))
    assert layer(x[:, :0]).shape == (1, 0, 40)
    return torch.tensor(errors).max().item()


def autocast_error(algorithm, device):
    matrix = draw_matrix(algorithm, 40, 48, device)
    x = torch.randn(3, 48, device=device)
    with mock.patch("torch.cuda.is_available", return_value=True), torch.autocast("cuda", torch.float16):
        y = make_layer(*matrix)(x)
    assert y.dtype == torch.float32
    return error(y.half(), x.half(), exact(*matrix))


def lora_error(algorithm, device):
    """Two adapted layers, so that the first adapter's gradient passes through a packed matrix."""
    from peft import LoraConfig, get_peft_model

    matrices = [draw_matrix(algorithm, 48, 48, device) for _ in range(2)]
    packed = nn.Sequential(*(make_layer(*matrix) for matrix in matrices))
    plain = nn.Sequential(*(nn.Linear(48, 48, bias=False, device=device) for _ in matrices))
    for layer, matrix in zip(plain, matrices, strict=True):
        layer.weight.data.copy_(exact(*matrix))
    config = LoraConfig(target_modules=["0", "1"], init_lora_weights=False)
    packed = get_peft_model(packed, config)
    plain = get_peft_model(plain, config).double()
    plain.load_state_dict({name: value for name, value in packed.state_dict().items() if "lora" in name}, strict=False)

    x = torch.randn(4, 48).to(device, torch.float16)
    results = []
    for model, inputs in ((packed, x), (plain, x.double())):
        y = model(inputs)
        y.square().sum().backward()
        results.append([y, *(weight.grad for weight in model.parameters() if weight.requires_grad)])
    assert len(results[0]) == 5
    errors = [(got - want).norm() / want.norm() for got, want in zip(*results, strict=True)]
    return torch.stack(errors).max().item() / 0.005


def all_errors(device):
    """At most 1 passes. So does no count of mismatches but 0, as each is doubled."""
    torch.manual_seed(0)
    errors = {}
    # With no torch form to fall back on, the layers can only pass on the kernels.
    with mock.patch.multiple(packed_cuda, product_in_torch=only_on_float32, input_gradient_in_torch=None):
        for algorithm in ALGORITHMS:
            for dtype in DTYPES:
                name = f"{algorithm}, {dtype}"
                errors[f"{name}, every code"] = 2 * mismatches_over_every_code(algorithm, dtype, device)
                errors[f"{name}, torch's decoding"] = 2 * mismatches_with_torchs_decoding(algorithm, dtype, device)
                errors[f"{name}, random sizes"] = random_sizes_error(algorithm, dtype, device)
                errors[f"{name}, a layer"] = layer_error(algorithm, dtype, device)
            errors[f"{algorithm}, autocast"] = autocast_error(algorithm, device)
            errors[f"{algorithm}, LoRA"] = lora_error(algorithm, device)
    return errors | {f"experts, {name}": error for name, error in expert_checks.all_errors(device).items()}


def only_on_float32(x, *matrix):
    """As the kernels' trial calls it."""
    assert x.dtype == torch.float32
    assert x.shape[1] == packed_cuda.TRIAL_COLUMNS
    return packed_torch.product(x, *matrix)


def interpret():
    triton_without_gpu.interpret()
    ops = PackedOps(packed_cuda.product, packed_cuda.input_gradient)
    with mock.patch("nemotron_h_vl.quantization.linear.select_packed_ops", return_value=ops):
        return all_errors("cpu")


def empty_matrix(algorithm, rows, columns):
    with torch.device("meta"):
        if algorithm == "FP8":
            return torch.empty(rows, columns, dtype=FP8), torch.empty(()), None
        pairs = torch.empty(rows, columns // 2, dtype=torch.uint8)
        return pairs, torch.empty(rows, columns // 16, dtype=FP8), torch.empty(())


def compile_12b(algorithm, dtype, capability, token_counts):
    """The trial's launches and then the model's. Says what they compile, and what the first product's loop is like."""
    from benchmarks.packed_instructions import cost_of

    launches = triton_without_gpu.compile_for(capability)
    for rows, columns in [(packed_cuda.TRIAL_ROWS, packed_cuda.TRIAL_COLUMNS), *SHAPES_12B]:
        for tokens in token_counts:
            x = torch.empty(tokens, columns, dtype=dtype, device="meta")
            packed_cuda.product(x, *empty_matrix(algorithm, rows, columns))
    _, kernel = launches[0]
    ptx = kernel.asm["ptx"]
    return {
        "compilations": len({kernel.hash for _, kernel in launches}),
        "shared bytes": max(kernel.metadata.shared for _, kernel in launches),
        "uses tensor cores": "mma.sync" in ptx,
        "loads ahead": "cp.async" in ptx,
        "flushes subnormals": ".ftz" in ptx,
        **cost_of(kernel, algorithm)._asdict(),
    }


def compile_and_trace():
    sys.path.insert(0, str(ROOT))
    from benchmarks.packed_instructions import compile_kernel, cost_of

    packed_cuda._try_kernels = lambda *_: 0.0  # nothing runs here
    results = {"kernels": {}, "benchmark": {}, "written": {}}
    for algorithm in ALGORITHMS:
        for capability in triton_without_gpu.SHARED_BYTES:
            token_counts = (1, 8, 9, 16, 17, 3400) if capability == 90 else (1, 17)
            report = compile_12b(algorithm, torch.bfloat16, capability, token_counts)
            results["kernels"][f"{algorithm} bfloat16 {capability}"] = report
        results["kernels"][f"{algorithm} float16 80"] = compile_12b(algorithm, torch.float16, 80, (1, 17))
        results["benchmark"][algorithm] = cost_of(compile_kernel(algorithm, "bfloat16", 8, 90), algorithm).instructions
        multiply(torch.empty(1, 48, dtype=torch.float16, device="meta"), *empty_matrix(algorithm, 1, 48))  # ragged

    results["experts"] = [expert_checks.compile_nano_omni(each) for each in ("plain", "NVFP4")]

    triton_without_gpu.let_torch_compile_trace()
    results["written"]["experts"] = expert_checks.traced_writes()
    packed_cuda._decide.cache_clear()
    for algorithm in ALGORITHMS:
        x = torch.empty(1, 1, 5120, dtype=torch.bfloat16, device="meta")
        results["written"][algorithm] = trace(packed_cuda.product, x, *empty_matrix(algorithm, 1024, 5120))
    return results


if __name__ == "__main__":
    print(json.dumps(interpret() if sys.argv[1] == "interpret" else compile_and_trace()))
