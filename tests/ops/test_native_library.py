"""How the CPU kernels are chosen and reached: from a model, under a compiler, on threads and after a fork."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_relatively_close, checkpoints, run_python, text_ids
from support.modelopt_exports import quantize
from torch import nn

from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.ops import native_library, packed_native
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseTextConfig
from nemotron_h_vl.parse.decoder import ParseDecoder
from nemotron_h_vl.quantization.linear import PackedLinear

needs_kernels = pytest.mark.skipif(not native_library.has_kernels(), reason=native_library.why_missing())
AFTER_A_FORK = """
import os, signal, torch
from nemotron_h_vl.ops.linear_cpu import native_linear
from nemotron_h_vl.ops.packed_native import exact_product

torch.set_grad_enabled(False)
torch.set_num_threads(1)
x, weight = torch.randn(40, 512), torch.randn(4096, 512)
packed = (weight.to(torch.float8_e4m3fn), torch.tensor(1.0), None)
products = lambda: torch.cat([native_linear(x, weight), exact_product(x.bfloat16(), *packed)])
want = products()
torch.set_num_threads(3)
weight.sum()  # starts torch's threads
threads = os.listdir("/proc/self/task")
assert torch.equal(products(), want)
assert os.listdir("/proc/self/task") == threads
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if torch.equal(products(), want) and weight.sum().isfinite() else 1)
print(os.wait()[1], torch.get_num_threads())
"""


@pytest.fixture
def calls(monkeypatch):
    """The name of each kernel that runs."""
    names = []
    call = native_library.Library.call
    monkeypatch.setattr(
        native_library.Library, "call", lambda self, name, *rest: names.append(name) or call(self, name, *rest)
    )
    return names


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(native_library, "LIBRARY", None)
    native_library.warn_of_missing_kernels.cache_clear()


def packed_layer(algorithm, columns=512):
    """And the matrix that it stands for."""
    torch.manual_seed(0)
    tensors, decoded = quantize(torch.randn(24, columns), algorithm)
    layer = PackedLinear(nn.Linear(columns, 24, bias=False), set(tensors) - {"weight"})
    layer.load_state_dict(tensors)
    return layer, decoded


@pytest.mark.parametrize(
    ("machine", "capability", "best"),
    [("x86_64", "AVX512", "avx512_vnni"), ("x86_64", "AVX2", "avx2"), ("x86_64", "DEFAULT", None),
     ("aarch64", "SVE256", "neon_dot"), ("arm64", "DEFAULT", "neon_dot"), ("ppc64le", "VSX", None)],
)  # fmt: skip
def test_the_best_build_follows_the_cpu(monkeypatch, machine, capability, best):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: capability)
    assert next(iter(native_library.suitable_builds()), None) == best


@needs_kernels
def test_a_missing_broken_or_outdated_build_is_passed_over(tmp_path, monkeypatch):
    name = native_library.LIBRARY.name
    shutil.copy(native_library.FOLDER / f"{name}.abi3.so", tmp_path)
    (tmp_path / "broken.abi3.so").write_text("no library")
    monkeypatch.setattr(native_library, "suitable_builds", lambda: ["missing", "broken", name])
    assert native_library.find_library(tmp_path).name == name
    monkeypatch.setattr(native_library, "INTERFACE_VERSION", 0)
    assert native_library.find_library(tmp_path) is None


@torch.no_grad()
def test_without_kernels_one_warning_says_what_is_slow_and_why(no_kernels, monkeypatch):
    monkeypatch.setattr(native_library, "suitable_builds", lambda: ["avx2"])
    x = torch.randn(1, 512).bfloat16()
    layer, decoded = packed_layer("NVFP4")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        packed_layer("FP8", 32)[0](x[:, :32])
        fast_products(x.float())
        assert not caught  # nothing there is much slower
        assert_relatively_close(layer(x), x.float() @ decoded.T, 0.005)
        fast_products(x)
    (warning,) = caught
    assert "slower with FP8 or NVFP4" in str(warning.message)
    assert "without a C++ compiler" in str(warning.message)

    native_library.warn_of_missing_kernels.cache_clear()
    monkeypatch.setattr(native_library, "__package__", "transformers_modules.export")
    with pytest.warns(UserWarning, match=r"code that was saved with it.*register\(\)"):
        fast_products(x)


@needs_kernels
@pytest.mark.parametrize(
    ("dtype", "variable", "has_gradients", "is_exact"),
    [("bfloat16", "", False, False), ("float16", "0", False, False), ("float16", "1", False, True),
     ("float16", "", True, True), ("float32", "", False, True), ("float64", "", False, True)],
)  # fmt: skip
def test_only_inference_in_16_bits_rounds_the_input(monkeypatch, dtype, variable, has_gradients, is_exact):
    monkeypatch.setenv("NEMOTRON_H_VL_EXACT", variable)
    layer, decoded = packed_layer("NVFP4")
    x = torch.randn(4, 512).to(getattr(torch, dtype)).requires_grad_(has_gradients)
    with torch.set_grad_enabled(has_gradients):
        got = layer(x)
    want = x.double() @ decoded.double().T
    error = (got - want).norm() / want.norm()
    assert error < 0.0004 if is_exact else 0.002 < error < 0.01


@needs_kernels
@torch.no_grad()
def test_a_matrix_unit_gets_long_inputs_in_16_bits(monkeypatch, calls):
    monkeypatch.setattr(packed_native, "has_matrix_unit", lambda dtype: True)
    monkeypatch.setattr(native_library, "AMX_LIBRARY", None)
    layer, decoded = packed_layer("FP8", 48)
    x = torch.randn(2, 70, 48).bfloat16()
    assert_relatively_close(layer(x), x.float() @ decoded.T, 0.01)
    layer(x[:, :5])
    assert calls == ["unpack_matrix", "product"]


@pytest.mark.skipif(not native_library.has_amx_kernel(), reason="needs a CPU with AMX")
@pytest.mark.parametrize(("algorithm", "fewest_rows"), [("FP8", 5), ("NVFP4", 13)])
@torch.no_grad()
def test_amx_gets_all_but_few_rows_of_bfloat16(calls, algorithm, fewest_rows):
    layer, decoded = packed_layer(algorithm)
    x = torch.randn(1, fewest_rows, 1024).bfloat16()[..., ::2]
    for each in (x, x[:, 1:], x.half()):
        assert_relatively_close(layer(each), each.float() @ decoded.T, 0.01)
    assert calls == ["packed_product", "product", "product"]


@needs_kernels
@torch.no_grad()
def test_what_does_not_fit_is_refused_before_a_kernel_reads_it(calls):
    layer, _ = packed_layer("NVFP4")
    with pytest.raises(ValueError, match="496 features, but the matrix takes 512"):
        layer(torch.randn(1, 496))
    layer.weight_scale.data = layer.weight_scale.data[1:]
    with pytest.raises(ValueError, match=r"\(23, 32\) is no NVFP4 matrix"):
        layer(torch.randn(1, 512))
    x = torch.randn(1, 512)
    for weight, bias in [(torch.ones(4, 513), None), (torch.ones(4, 512), torch.ones(3))]:
        with fast_products(x), pytest.raises(RuntimeError):
            F.linear(x, weight, bias)
    assert calls == []


@needs_kernels
@torch.no_grad()
def test_every_layout_of_the_operands_gives_torchs_result():
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2, 1024)[:, ::2], torch.randn(512, 512), torch.randn(1024)
    for operands in [(x, weight), (x[0], weight, bias[:512]), (x, weight.T), (x, weight, bias[::2]), (x[:0], weight)]:
        with fast_products(x):
            got = F.linear(*operands)
        torch.testing.assert_close(got, F.linear(*operands), atol=1e-4, rtol=0)
    layer, decoded = packed_layer("FP8")
    for each in (x, x[0], x[:0], x.expand(40, 2, 512)):
        torch.testing.assert_close(layer(each), each @ decoded.T, atol=1e-4, rtol=0)


@needs_kernels
@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_layer_still_runs_the_kernel(calls):
    layer, decoded = packed_layer("NVFP4")
    x = torch.randn(2, 512)
    assert_relatively_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), x @ decoded.T, 1e-5)
    assert calls == ["product"]


@needs_kernels
@torch.no_grad()
def test_a_model_gives_the_same_with_the_kernels_as_without(monkeypatch, calls):
    model = checkpoints.make_model(hidden_size=512, mamba_head_dim=16, ssm_state_size=16).language_model
    mask = torch.ones(2, 20, dtype=torch.long)
    mask[0, :7] = 0
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}

    def logits():
        return torch.stack(model.generate(text_ids(2, 20), attention_mask=mask, **options).logits)

    got = logits()
    pattern = model.config.hybrid_override_pattern
    assert calls.count("product") == 3 * sum(type(module) is nn.Linear for module in model.modules())
    assert calls.count("mamba_scan") == calls.count("mamba_convolve") == 3 * pattern.count("M")
    assert calls.count("rms_norm") == 3 * (len(pattern) + pattern.count("M") + 1)
    monkeypatch.setattr(native_library, "LIBRARY", None)
    assert_relatively_close(got, logits())


@needs_kernels
@torch.no_grad()
def test_parses_decoder_gets_the_same_products(monkeypatch, calls):
    config = NemotronParseTextConfig(
        d_model=512, decoder_layers=2, decoder_ffn_dim=64, decoder_attention_heads=8, vocab_size=32
    )
    torch.manual_seed(0)
    decoder = ParseDecoder(config, extra_heads=0).eval()
    embeds = torch.randn(1, 3, 512)

    def states():
        return decoder(embeds, BatchLayout.of(embeds, None, None), None)[-1]

    got = states()
    assert calls == ["product"] * sum(type(module) is nn.Linear for module in decoder.modules())
    monkeypatch.setattr(native_library, "LIBRARY", None)
    assert_relatively_close(got, states())


@needs_kernels
@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads as Linux lists them")
def test_the_kernels_use_torchs_threads_and_survive_a_fork(tmp_path):
    assert run_python("-c", AFTER_A_FORK, cwd=tmp_path).stdout == "0 3\n"
