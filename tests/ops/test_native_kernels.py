"""Each build of the CPU kernels, against float64: those that this CPU can run as installed, and the others emulated."""

import random
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from support import assert_relatively_close
from support.modelopt_exports import FP4, FP8, quantize
from support.native_builds import SETUP, Runner, arm_program, start_emulated

from nemotron_h_vl.ops import attention_native, linear_cpu, mamba_native, native_library, packed_native
from nemotron_h_vl.ops.packed_native import exact_product, inference_product

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
INSTALLED = [f"installed {name}" for name in native_library.suitable_builds()]
EMULATED = [pytest.param(name, marks=pytest.mark.slow) for name in ("avx512", "avx512_vnni", *SETUP["ARM"])]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(scope="module", params=[*INSTALLED, *EMULATED])
def build(request, programs):
    name = request.param.removeprefix("installed ")
    if request.param in INSTALLED:
        yield native_library.open_library(native_library.FOLDER, name) or pytest.skip("not built, or not for this CPU")
    else:
        with closing(start_emulated(name, programs)) as runner:
            yield runner


@pytest.fixture
def kernels(build, monkeypatch):
    monkeypatch.setattr(native_library, "LIBRARY", build)
    monkeypatch.setattr(native_library, "AMX_LIBRARY", None)
    monkeypatch.setattr(packed_native, "has_matrix_unit", lambda dtype: False)
    monkeypatch.delenv(packed_native.EXACT_VARIABLE, raising=False)
    torch.manual_seed(0)
    with torch.no_grad():
        yield build


def natively(operation, *arguments):
    """Without the fallback on torch, which would pass these tests too."""
    result = operation.__wrapped__(*arguments)
    assert result is not None
    return result


def sizes(column_multiple):
    """Tokens, rows and columns: each height of a tile, both sides of each edge, several slabs, and two passes."""
    draw = random.Random(0)
    small = [(tokens, draw.randint(1, 140), draw.randint(1, 300)) for tokens in (*range(1, 10), 13)]
    for tokens, rows, columns in [*small, (1, 64, 256), (8, 3, 2100), (259, 2, 16)]:
        yield tokens, rows, columns + -columns % column_multiple


def random_matrix(algorithm, rows, columns):
    """A product's last three arguments, and the float64 matrix that they stand for."""
    tensors, decoded = quantize(torch.randn(rows, columns), algorithm)
    return (tensors["weight"], tensors["weight_scale"], tensors.get("weight_scale_2")), decoded.double()


def assert_rounded_once(got, want):
    """Half a unit of the result's last place, beside the error of a float32 sum."""
    noise = 2e-6 * want.abs().max().item()
    torch.testing.assert_close(got.double(), want, rtol=torch.finfo(got.dtype).eps / 2, atol=noise + 1e-7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_plain_product_is_the_exact_one_rounded_once(kernels, dtype):
    for tokens, rows, columns in sizes(1):
        operands = [torch.randn(shape).to(dtype) for shape in ((tokens, columns), (rows, columns), (rows,))]
        operands = operands[: 2 + tokens % 2]
        want = F.linear(*(each.double() for each in operands))
        assert_rounded_once(natively(linear_cpu.native_linear, *operands), want)


@pytest.mark.parametrize(("algorithm", "is_amd"), [("FP8", False), ("FP8", True), ("NVFP4", False)])
def test_an_exact_packed_product_is_rounded_once(kernels, monkeypatch, algorithm, is_amd):
    column_multiple = 16 if algorithm == "NVFP4" else 1
    monkeypatch.setattr(packed_native, "is_amd", lambda: is_amd)
    monkeypatch.setattr(linear_cpu, "WEIGHTS_PER_BLOCK", 1)
    for tokens, rows, columns in [*sizes(column_multiple), (70, 150, 45 + -45 % column_multiple)]:
        matrix, decoded = random_matrix(algorithm, rows, columns)
        x = torch.randn(tokens, columns).to(DTYPES[tokens % 3])
        assert_rounded_once(exact_product(x, *matrix), x.double() @ decoded.T)


@pytest.fixture
def flushing_subnormals():
    torch.set_flush_denormal(True)
    yield
    torch.set_flush_denormal(False)


@pytest.mark.parametrize(("min_rows_to_unpack", "is_amd"), [(1, False), (1000, False), (1000, True)])
def test_every_code_has_its_value(kernels, flushing_subnormals, monkeypatch, min_rows_to_unpack, is_amd):
    monkeypatch.setattr(packed_native, "is_amd", lambda: is_amd)
    monkeypatch.setattr(packed_native, "MIN_ROWS_TO_UNPACK", min_rows_to_unpack)
    every = torch.arange(256).byte()
    finite = every[every % 128 != 127].view(FP8)[:, None]
    one = torch.tensor(1.0)
    x = torch.tensor([[1], [2.0**-60], [2.0**60]])
    assert torch.equal(exact_product(x, finite, one, None), x * finite.float().T)

    codes = torch.arange(32) * 7 % 16 ^ torch.arange(32) // 16  # each code, as a low and as a high nibble
    matrix = ((codes[::2] + 16 * codes[1::2]).byte().expand(254, -1), finite.expand(-1, 2), one)
    want = FP4[codes] * finite.float()
    assert torch.equal(exact_product(torch.eye(32), *matrix).T, want)
    assert torch.equal(inference_product(127 * torch.eye(32).half() / 128, *matrix).T, (want * 127 / 128).half())


def test_the_8_bit_product_is_the_exact_one_of_the_rounded_input(kernels):
    for tokens, rows, columns in sizes(16):
        matrix, decoded = random_matrix("NVFP4", rows, columns)
        # Whole numbers with a 127 in each group, times a step of the group's own.
        levels = torch.randint(-126, 127, (tokens, columns // 16, 16))
        levels.scatter_(2, torch.randint(16, (*levels.shape[:2], 1)), 127 if tokens % 2 else -127)
        steps = 2.0 ** torch.randint(-9, -3, (*levels.shape[:2], 1))
        nudges = torch.randint(-1, 2, levels.shape) * (levels.abs() < 64) / 4
        x = ((levels + nudges) * steps).flatten(1).to(DTYPES[1 + tokens % 2])
        assert_rounded_once(inference_product(x, *matrix), (levels * steps).flatten(1).double() @ decoded.T)


@pytest.mark.parametrize("outlier", [1, 30, 127, 1e4])
def test_8_bits_stay_within_a_hundredth_whatever_the_outliers(kernels, outlier):
    matrix, decoded = random_matrix("NVFP4", 64, 512)
    x = torch.randn(6, 512)
    for token, spacing in enumerate((16, 50, 512)):
        x[token, ::spacing] *= outlier
    x[3] = (x[3].relu() * outlier).square()
    x[4] *= 1e-20
    x[5, ::16] = 2 * outlier  # the worst: in each group, the other values are as large as the rounding can lose
    x = x.bfloat16()
    want = x.double() @ decoded.T
    errors = (inference_product(x, *matrix) - want).norm(dim=1) / want.norm(dim=1)
    assert errors.max() < 0.01


def test_zeros_stay_and_what_is_not_finite_spoils_only_its_row(kernels):
    matrix, _ = random_matrix("NVFP4", 5, 48)
    x = torch.zeros(4, 48).bfloat16()
    x[1, 3] = torch.nan
    x[2, 47] = -torch.inf
    for y in (inference_product(x, *matrix), exact_product(x, *matrix)):
        assert not y[1:3].isfinite().any()
        assert not y[[0, 3]].any()


def test_a_row_gives_the_same_bits_alone_as_among_others(kernels):
    """So beams and speculative decoding see the products of ordinary decoding."""
    matrix, decoded = random_matrix("NVFP4", 9, 2080)
    x = torch.randn(11, 2080)
    for product in (
        lambda x: inference_product(x.half(), *matrix),
        lambda x: exact_product(x, *matrix),
        lambda x: natively(linear_cpu.native_linear, x, decoded.float()),
    ):
        assert torch.equal(product(x)[[0, 10]], torch.stack([product(x[0]), product(x[10])]))


@pytest.fixture
def amx():
    if not native_library.has_amx_kernel():
        pytest.skip("needs a CPU with AMX")
    torch.manual_seed(0)
    return lambda x, *matrix: packed_native.PackedMatrix(*matrix).multiply_on_amx(x.bfloat16())


@pytest.mark.parametrize(("algorithm", "column_multiple"), [("FP8", 1), ("NVFP4", 16)])
def test_the_product_on_amx_is_the_exact_one_rounded_once(amx, algorithm, column_multiple):
    several_slabs_and_chunks = [(33, 300, 1104), (48, 512, 1024)]
    several_batches_and_passes = [(321, 270, 80), (1300, 17, 576)]
    for tokens, rows, columns in [*sizes(column_multiple), *several_slabs_and_chunks, *several_batches_and_passes]:
        matrix, decoded = random_matrix(algorithm, rows, columns)
        x = torch.randn(tokens, columns).bfloat16()
        assert_rounded_once(amx(x, *matrix), x.double() @ decoded.T)


def test_every_code_has_its_value_on_amx(amx):
    every = torch.arange(256).byte()
    finite = every[every % 128 != 127].view(FP8)[:, None]
    one = torch.tensor(1.0)
    assert torch.equal(amx(torch.eye(254), finite.T, one, None).float(), finite.float())
    codes = torch.arange(32) * 7 % 16 ^ torch.arange(32) // 16
    matrix = ((codes[::2] + 16 * codes[1::2]).byte().expand(254, -1), finite.expand(-1, 2), one)
    assert torch.equal(amx(torch.eye(32), *matrix).T.float(), FP4[codes] * finite.float())


def test_what_is_not_finite_spoils_only_its_row_on_amx(amx):
    matrix, _ = random_matrix("NVFP4", 5, 48)
    x = torch.zeros(4, 48)
    x[1, 0] = torch.nan
    x[2, 47] = -torch.inf
    y = amx(x, *matrix)
    assert not y[1:3].isfinite().any()
    assert not y[[0, 3]].any()


def recurrence(x, dt, A, B, C, D, state):
    """Mamba-2's definition, in float64."""
    x, dt, A, B, C, D, state = (each.double() for each in (x, dt, A, B, C, D, state))
    B, C = (each.repeat_interleave(x.shape[2] // each.shape[2], dim=2) for each in (B, C))
    outputs = []
    for t in range(x.shape[1]):
        written = torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], B[:, t])
        state = state * (dt[:, t] * A).exp()[..., None, None] + written
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, C[:, t]) + D[:, None] * x[:, t])
    return torch.stack(outputs, dim=1), state


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_scan_and_the_step_follow_the_recurrence(kernels, dtype):
    x = torch.randn(2, 19, 6, 64).to(dtype)[..., :32]
    B, C = torch.randn(2, 2, 19, 2, 48).to(dtype)
    raw_dt = torch.randn(2, 19, 6).to(dtype)
    A, D, bias = -torch.rand(6), torch.randn(6), torch.randn(6)
    dt = F.softplus(raw_dt + bias).clamp(0.2, 1.5)
    first_state = torch.randn(2, 6, 32, 48)

    y, state = natively(mamba_native.scan, x[:, :18], dt[:, :18], A, B[:, :18], C[:, :18], D, first_state, 128)
    last_y = natively(mamba_native.step, x[:, 18], raw_dt[:, 18], A, B[:, 18], C[:, 18], D, state, bias, (0.2, 1.5))
    want_y, want_state = recurrence(x, dt, A, B, C, D, first_state)
    assert_rounded_once(torch.cat([y, last_y[:, None]], dim=1), want_y)
    assert_relatively_close(state, want_state, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("channels", "has_bias"), [(16, False), (1040, True)])
def test_the_convolution_and_its_step_equal_torchs_conv1d(kernels, dtype, channels, has_bias):
    inputs = torch.randn(2, 9, channels).to(dtype)
    weight = torch.randn(channels, 4).to(dtype)
    bias = torch.randn(channels).to(dtype) if has_bias else None
    summed = F.conv1d(
        inputs.double().mT, weight.double()[:, None], bias.double() if has_bias else None, groups=channels
    )
    want = F.silu(summed.mT)

    history = inputs[:, :3].contiguous()
    assert_rounded_once(natively(mamba_native.convolve, inputs[:, 3:], weight, bias, history), want)
    steps = [natively(mamba_native.convolve_step, inputs[:, t], weight, bias, history) for t in (3, 4)]
    assert_rounded_once(torch.stack(steps, dim=1), want[:, :2])
    assert torch.equal(history, inputs[:, 2:5])


def test_silu_is_accurate_over_the_whole_range(kernels):
    x = torch.cat([torch.linspace(-100, 100, 1020), torch.tensor([-1e4, 3e38, torch.inf, torch.nan])])[None]
    only_the_last = torch.eye(4)[3].expand(1024, 4)
    got = natively(mamba_native.convolve_step, x, only_the_last, None, torch.zeros(1, 3, 1024))
    torch.testing.assert_close(got.double(), F.silu(x.double()), rtol=5e-7, atol=1e-33, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_norms_follow_their_definition(kernels, dtype):
    x, gate = torch.randn(2, 3, 192).to(dtype).chunk(2, dim=-1)
    weight = torch.randn(96).to(dtype)

    def normalised(values, group_size):
        groups = values.unflatten(-1, (-1, group_size))
        return (groups / (groups.square().mean(-1, keepdim=True) + 0.1).sqrt()).flatten(-2) * weight

    gated = x.double() * F.silu(gate.double())
    assert_rounded_once(natively(mamba_native.gated_norm, x, gate, weight, 32, 0.1), normalised(gated, 32))
    several_tasks = torch.randn(200, 96).to(dtype)
    for each in (x, several_tasks):
        assert_rounded_once(natively(mamba_native.rms_norm, each, weight, 0.1), normalised(each.double(), 96))


def attention_in_float64(qkv):
    query, key, value = qkv.double().permute(2, 0, 3, 1, 4)
    return ((query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value).transpose(1, 2)


@pytest.mark.parametrize(
    ("batch", "length", "heads", "size", "spread"),
    [(2, 1, 2, 8, 1), (1, 50, 1, 72, 1), (2, 97, 2, 8, 6), (1, 200, 1, 16, 3), (1, 9, 1, 128, 1)],
)
def test_attention_follows_its_definition(kernels, monkeypatch, batch, length, heads, size, spread):
    """A wide spread gives scores that would overflow, and a highest score that changes from block to block."""
    monkeypatch.setattr(attention_native, "MIN_LENGTH", 1)
    qkv = torch.randn(batch, length, 3, heads, size) * spread
    got = natively(attention_native.self_attention_on_cpu, qkv)
    torch.testing.assert_close(got.double(), attention_in_float64(qkv), atol=2e-6 * spread**3, rtol=0)
    qkv[0, 0, 1, 0, 0] = torch.nan  # in a key
    got = natively(attention_native.self_attention_on_cpu, qkv)
    assert torch.equal(got.isnan(), attention_in_float64(qkv).isnan())


@pytest.mark.parametrize("streams", [1, 4])
def test_the_benchmarks_limit_reads_every_word(kernels, streams):
    words = torch.randint(2**31, (3, 128), dtype=torch.int32)
    results = words.new_empty(3)
    kernels.call("read_memory", words, 3, 128, streams, results)
    for column in words.T:
        results ^= column
    assert not results.any()


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "has_dot_product"), [("cortex-a53", False), ("cortex-a76", True)])
def test_the_build_with_arms_dot_product_knows_where_it_runs(programs, cpu, has_dot_product):
    with closing(Runner("qemu-aarch64", "-cpu", cpu, arm_program("neon_dot", programs))) as runner:
        assert (runner.result_of("check_cpu") == 0) == has_dot_product
