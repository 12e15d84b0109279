"""Choosing a back end, and the CUDA back end as far as it can be checked without a GPU."""

import importlib.util
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, backend_checks, checkpoints, text_ids
from support.triton_without_gpu import KERNEL_SOURCES, SHARED_BYTES, run_checks
from transformers import AutoModelForCausalLM

from nemotron_h_vl.ops import mamba_backends, mamba_cuda, mamba_torch

SCAN_KERNELS = {
    "_chunk_cumsum_fwd_kernel",
    "_chunk_state_fwd_kernel",
    "_state_passing_fwd_kernel",
    "_bmm_chunk_fwd_kernel",
    "_chunk_scan_fwd_kernel",
}


def check_without_gpu(mode, tmp_path):
    if not (KERNEL_SOURCES / "mamba_ssm").exists() and not importlib.util.find_spec("mamba_ssm"):
        pytest.skip("needs mamba-ssm, which `make test` installs")
    return run_checks("backend_checks", mode, tmp_path)


@pytest.mark.slow
def test_the_real_kernels_equal_the_torch_back_end_in_tritons_interpreter(tmp_path):
    differences = check_without_gpu("interpret", tmp_path)
    assert 0 < differences["aligned"] < 1e-4  # exactly 0 would mean that the same code ran twice
    assert 0 < differences["unaligned"] < 1e-4
    assert 0 < differences["own convolution"] < 1e-4
    assert 0 < differences["bfloat16"] < 5e-2
    # The kernels sum decays over a whole chunk, so gradients across a boundary cancel only up to rounding.
    assert all(difference < 1e-4 and leak < 1e-6 for difference, leak in differences["packing"]), differences
    assert differences["adapters without gradient"] == []


@pytest.mark.slow
def test_the_12b_layer_compiles_without_tuning_and_fits_shared_memory(tmp_path):
    results = check_without_gpu("compile", tmp_path)
    assert results["benchmarked"] == []
    others = {
        "_convolve_kernel",
        "_convolve_step_kernel",
        "_selective_scan_update_kernel",
        "_layer_norm_fwd_1pass_kernel",
    }
    for capability in (89, 90):
        shared_bytes = results[f"inference, sm_{capability}"]
        assert shared_bytes.keys() == SCAN_KERNELS | others
        assert max(shared_bytes.values()) <= SHARED_BYTES[capability]
    training = results["training, sm_90"]
    assert training.keys() >= SCAN_KERNELS | {"_chunk_scan_chunk_state_bwd_dx_kernel", "_layer_norm_bwd_kernel"}
    assert max(training.values()) <= SHARED_BYTES[90]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)], ids=str)
def test_a_model_on_our_convolution_equals_the_torch_back_end(dtype, tolerance):
    model = checkpoints.make_model(**backend_checks.ALIGNED).to("cuda", dtype)
    with backend_checks.causal_conv1d_as(None):
        assert 0 < backend_checks.worst_difference(model, length=300) < tolerance


@pytest.fixture
def without(monkeypatch):
    """Makes exactly the named kernel packages unimportable."""

    def forget():
        mamba_cuda.missing_packages.cache_clear()
        mamba_backends.select_ops.cache_clear()
        mamba_cuda._warn_of_slow_gradients.cache_clear()

    def remove(*packages):
        for package in ("mamba_ssm", "causal_conv1d"):
            module = "no_such_module" if package in packages else "math"
            monkeypatch.setattr(mamba_cuda, f"_load_{package}", lambda module=module: importlib.import_module(module))
        forget()

    yield remove
    forget()


def test_cuda_without_mamba_ssm_is_an_error_at_load(without, published):
    without("mamba_ssm")
    with pytest.raises(ImportError, match=r"(?s)no_such_module.*pip install .*mamba-ssm"):
        AutoModelForCausalLM.from_pretrained(published, mamba_backend="cuda")


def test_cuda_on_a_cpu_is_an_error(without, model):
    without()
    model.config.mamba_backend = "cuda"
    with pytest.raises(ValueError, match="on 'cpu'"):
        model(text_ids(1, 3))


@pytest.mark.parametrize(
    ("missing", "convolve"),
    [(["mamba_ssm"], mamba_cuda.convolve), (["mamba_ssm", "causal_conv1d"], mamba_torch.convolve)],
)
def test_auto_on_a_gpu_without_mamba_ssm_warns_once_and_keeps_the_kernels_that_it_has(without, missing, convolve):
    without(*missing)
    with pytest.warns(UserWarning, match=r"pip install .*mamba-ssm") as caught:
        mamba_backends.select_ops("auto", "cuda")
    with warnings.catch_warnings(action="error"):
        ops = mamba_backends.select_ops("auto", "cuda")
    assert (len(caught), ops.scan, ops.convolve) == (1, mamba_torch.scan, convolve)


@pytest.mark.parametrize("backend", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("missing", "convolutions"),
    [
        ([], (mamba_cuda.convolve, mamba_cuda.convolve_step)),
        (["causal_conv1d"], (mamba_cuda.triton_convolve, mamba_cuda.triton_convolve_step)),
    ],
)
def test_the_convolution_is_causal_conv1d_or_else_ours_without_a_word(without, backend, missing, convolutions):
    without(*missing)
    with warnings.catch_warnings(action="error"):
        ops = mamba_backends.select_ops(backend, "cuda")
    assert (ops.convolve, ops.convolve_step) == convolutions
    assert (ops.scan, ops.step, ops.gated_norm) == (mamba_cuda.scan, mamba_cuda.step, mamba_cuda.gated_norm)


@pytest.mark.parametrize("trained", range(4), ids=["x", "weight", "bias", "history"])
def test_gradients_without_causal_conv1d_take_the_torch_form_and_say_so_once(without, trained):
    without("causal_conv1d")
    torch.manual_seed(0)
    inputs = [torch.randn(2, 9, 5), torch.randn(5, 4), torch.randn(5), torch.randn(2, 3, 5)]
    inputs[trained].requires_grad_()
    convolve = mamba_backends.select_ops("auto", "cuda").convolve
    with pytest.warns(UserWarning, match=r"(?s)With gradients.*pip install .*causal-conv1d"):
        convolve(*inputs)
    with warnings.catch_warnings(action="error"):
        y = convolve(*inputs)

    x, weight, bias, history = inputs
    want = F.silu(F.conv1d(torch.cat([history, x], dim=1).mT, weight[:, None], bias, groups=5))
    torch.testing.assert_close(
        torch.autograd.grad(y.sum(), inputs[trained]), torch.autograd.grad(want.sum(), inputs[trained])
    )


@pytest.mark.parametrize(("backend", "device"), [("auto", "mps"), ("torch", "cpu"), ("torch", "cuda")])
def test_torch_is_chosen_without_a_word_where_it_is_expected(without, backend, device):
    without("mamba_ssm", "causal_conv1d")
    with warnings.catch_warnings(action="error"):
        assert mamba_backends.select_ops(backend, device) == mamba_backends.MambaOps()


def test_a_call_that_would_wrap_32_bit_offsets_is_refused():
    projection = torch.empty(2, 47394, 22656, device="meta")
    with pytest.raises(ValueError, match=r"at most 94786 tokens .* not 94788"):
        mamba_cuda.gated_norm(projection[..., :10240].clone(), projection[..., :10240], None, 1280, 1e-5)


def test_the_docs_give_the_install_commands_of_the_messages():
    manual = (ROOT / "docs" / "guides" / "gpu.md").read_text()
    assert all(command in manual for command in (mamba_cuda.BUILD_TOOLS_COMMAND, *mamba_cuda.INSTALL_COMMANDS.values()))
