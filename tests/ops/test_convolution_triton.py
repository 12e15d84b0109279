"""Our Triton convolution: in the interpreter, through the compiler, and on a GPU."""

import importlib

import pytest
import torch
from support import PACKAGE, triton_without_gpu
from transformers.dynamic_module_utils import get_imports

from nemotron_h_vl.hf.flat_modules import flatten


@pytest.fixture
def checks():
    pytest.importorskip("triton")
    return importlib.import_module("support.convolution_checks")


def too_large(errors):
    assert len(errors) > 20
    return {name: error for name, error in errors.items() if not error <= 1}


@pytest.mark.slow
def test_it_equals_conv1d_in_tritons_interpreter(tmp_path):
    errors = triton_without_gpu.run_checks("convolution_checks", "interpret", tmp_path)
    assert too_large(errors) == {}


@pytest.mark.slow
def test_it_compiles_once_for_all_lengths_and_torch_compile_traces_it(tmp_path):
    results = triton_without_gpu.run_checks("convolution_checks", "compile", tmp_path)
    for target in ("sm_80", "sm_89", "sm_90"):
        assert results[target] == {"launches": 12, "compilations": 3, "moves 16 bytes at once": True, "shared bytes": 0}
    assert results["written by prefill"] == [["y"]]
    assert results["written by a step"] == [["history", "y"]]


def test_it_travels_with_a_checkpoint_that_loads_without_triton(tmp_path):
    files = flatten(PACKAGE, ["ops.mamba_backends"])
    assert "ops_convolution_triton.py" in files
    required = set()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        required.update(get_imports(tmp_path / name))
    assert "torch" in required
    assert not required & {"triton", "mamba_ssm", "causal_conv1d"}


@pytest.mark.gpu
def test_it_equals_conv1d_on_a_gpu(checks):
    assert too_large(checks.all_errors("cuda")) == {}


@pytest.mark.gpu
def test_it_equals_conv1d_at_the_12b_width(checks):
    inputs = checks.inputs_12b(2, 700, "cuda")
    assert checks.error(checks.convolve(*inputs), checks.exact(*inputs)) <= 1


@pytest.mark.gpu
def test_it_runs_on_the_gpu_of_its_input(checks):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert checks.prefill_error(checks.Case(), "cuda:1") <= 1
    assert checks.steps_error(checks.Case(), "cuda:1") <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_captured_step_advances_the_history_at_each_replay(checks, is_compiled):
    x, weight, bias, history = checks.inputs_12b(32, 50, "cuda")
    want = checks.exact(x, weight, bias, history)
    step = torch.compile(checks.convolve_step, fullgraph=True) if is_compiled else checks.convolve_step
    latest = x[:, 0].clone()
    step(latest, weight, bias, history.clone())  # compiling cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step(latest, weight, bias, history)

    outputs = []
    for position in x.unbind(1):
        latest.copy_(position)
        graph.replay()
        outputs.append(y.clone())
    assert checks.error(torch.stack(outputs, dim=1), want) <= 1
    assert torch.equal(history, x[:, -3:])
