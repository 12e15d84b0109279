"""Choosing a back end, and the CUDA back end as far as it can be checked without a GPU."""

import importlib.util
import json
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
from support import ROOT, run_python, text_ids
from transformers import AutoModelForCausalLM

from nemotron_h_vl.ops import mamba_backends, mamba_cuda, mamba_torch

# `make test` puts mamba-ssm here, out of the way of transformers, whose own NemotronH is an oracle in other tests.
KERNEL_SOURCES = Path(sys.prefix) / "kernel-sources"
H100_SHARED_BYTES = 232448


def check_without_gpu(mode, tmp_path, **environment):
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    if not (KERNEL_SOURCES / "mamba_ssm").exists() and not importlib.util.find_spec("mamba_ssm"):
        pytest.skip("needs mamba-ssm, which `make test` installs")
    path = os.pathsep.join(filter(None, [str(KERNEL_SOURCES), os.environ.get("PYTHONPATH")]))
    environment |= {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(tmp_path)}
    done = run_python("-m", "support.backend_checks", mode, cwd=tmp_path, **environment)
    return json.loads(done.stdout.splitlines()[-1])


def test_the_real_kernels_equal_the_torch_back_end_in_tritons_interpreter(tmp_path):
    differences = check_without_gpu("interpret", tmp_path, TRITON_INTERPRET="1")
    assert 0 < differences["aligned"] < 1e-4  # exactly 0 would mean that the same code ran twice
    assert 0 < differences["unaligned"] < 1e-4
    assert 0 < differences["bfloat16"] < 5e-2
    # The kernels sum decays over a whole chunk, so gradients across a boundary cancel only up to rounding.
    assert all(difference < 1e-4 and leak < 1e-6 for difference, leak in differences["packing"]), differences
    assert differences["adapters without gradient"] == []


def test_the_kernels_compile_for_sm_90_at_the_12b_shapes(tmp_path):
    kernels = check_without_gpu("compile", tmp_path, TRITON_INTERPRET="0")
    forward = {"_chunk_scan_fwd_kernel", "_selective_scan_update_kernel", "_layer_norm_fwd_1pass_kernel"}
    assert kernels.keys() >= forward | {"_chunk_scan_chunk_state_bwd_dx_kernel", "_layer_norm_bwd_kernel"}
    assert all(size > 0 and shared <= H100_SHARED_BYTES for size, shared in kernels.values())


@pytest.fixture
def without(monkeypatch):
    """Makes exactly the named kernel packages unimportable."""

    def forget():
        mamba_cuda.missing_packages.cache_clear()
        mamba_backends.select_ops.cache_clear()

    def remove(*packages):
        for package in ("mamba_ssm", "causal_conv1d"):
            module = "no_such_module" if package in packages else "math"
            monkeypatch.setattr(mamba_cuda, f"_load_{package}", lambda module=module: importlib.import_module(module))
        forget()

    yield remove
    forget()


def test_cuda_without_its_kernels_is_an_error_at_load(without, published):
    without("causal_conv1d")
    with pytest.raises(ImportError, match=r"(?s)no_such_module.*pip install .*causal-conv1d"):
        AutoModelForCausalLM.from_pretrained(published, mamba_backend="cuda")


def test_cuda_on_a_cpu_is_an_error(without, model):
    without()
    model.config.mamba_backend = "cuda"
    with pytest.raises(ValueError, match="on 'cpu'"):
        model(text_ids(1, 3))


def test_auto_on_a_gpu_warns_once_and_keeps_the_kernels_that_it_has(without):
    without("causal_conv1d")
    with pytest.warns(UserWarning, match=r"pip install .*causal-conv1d") as caught:
        ops, _ = (mamba_backends.select_ops("auto", "cuda") for _ in range(2))
    assert (len(caught), ops.scan, ops.convolve) == (1, mamba_cuda.scan, mamba_torch.convolve)


@pytest.mark.parametrize(("backend", "device"), [("auto", "cpu"), ("torch", "cuda")])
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
