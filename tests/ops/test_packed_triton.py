"""Our kernels for FP8, NVFP4 and experts: interpreted, compiled, on a GPU, and where they cannot be used."""

import importlib
import sys
import warnings

import pytest
import torch
from support import PACKAGE, assert_relatively_close, text_ids, triton_without_gpu
from support.decoding import EAGER, logits_of
from support.modelopt_exports import make_export, quantize, write
from transformers import AutoModelForCausalLM
from transformers.dynamic_module_utils import get_imports

from nemotron_h_vl.decoding.graph_slot import slot_of
from nemotron_h_vl.hf.flat_modules import flatten
from nemotron_h_vl.ops import packed_cuda, packed_torch

both_formats = pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
MOST_INSTRUCTIONS = {"FP8": 5.5, "NVFP4": 3.8}  # for a weight


@pytest.fixture
def checks():
    pytest.importorskip("triton")
    return importlib.import_module("support.packed_checks")


@pytest.fixture
def undecided():
    packed_cuda._decide.cache_clear()
    yield
    packed_cuda._decide.cache_clear()


def too_large(errors):
    assert len(errors) == 28
    return {name: error for name, error in errors.items() if not error <= 1}


@pytest.mark.slow
def test_they_equal_float64_in_tritons_interpreter(tmp_path):
    assert too_large(triton_without_gpu.run_checks("packed_checks", "interpret", tmp_path)) == {}


@pytest.mark.slow
def test_they_compile_to_short_loops_once_for_all_matrices_and_torch_compile_traces_them(tmp_path):
    results = triton_without_gpu.run_checks("packed_checks", "compile", tmp_path)
    assert {name.split()[2] for name in results["kernels"]} == {"80", "89", "90", "120"}
    for algorithm, instructions in results["benchmark"].items():
        assert instructions == results["kernels"][f"{algorithm} bfloat16 90"]["instructions"]
    for name, kernel in results["kernels"].items():
        algorithm, _, capability = name.split()
        assert 2 < kernel.pop("instructions") < MOST_INSTRUCTIONS[algorithm], name
        assert kernel.pop("shared bytes") < triton_without_gpu.SHARED_BYTES[int(capability)] / 2, name
        assert kernel == {
            "compilations": 4 if capability == "90" else 3,  # for 8 tokens, for 16 if asked, the sum and decoding
            "uses tensor cores": True,
            "loads ahead": True,
            "flushes subnormals": False,
            "spilled_bytes": 0,
        }, name
    assert results["written"].pop("experts") == [["scores"], ["chosen", "weights"], ["y"], ["y"]]
    assert results["written"] == {"FP8": [["parts"], ["y"]], "NVFP4": [["parts"], ["y"]]}
    wanted = {"fits thrice in an SM": True, "uses tensor cores": True, "loads single numbers": False}
    assert results["experts"] == [wanted, wanted]


def test_they_travel_with_a_checkpoint_that_loads_without_triton(tmp_path):
    files = flatten(PACKAGE, ["ops.packed_backends"])
    assert "ops_packed_triton.py" in files
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert "triton" not in get_imports(tmp_path / name)


def fail_to_compile(*arguments):
    raise RuntimeError("Failed to find C compiler")


def swap_two_columns(x, weight, scale, scale_2, tiling):
    return packed_torch.product(x[:, [1, 0, *range(2, x.shape[1])]], weight, scale, scale_2)


def give_nan(x, weight, scale, scale_2, tiling):
    return x.new_full((len(x), len(weight)), torch.nan)


@both_formats
@pytest.mark.usefixtures("undecided")
@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        ("no Triton", "need Triton.*pip install triton"),
        ("an old GPU", r"capability \(8, 0\) or more, not \(7, 5\)"),
        ("float32", "do not take torch.float32"),
        (fail_to_compile, "cannot run .*Failed to find C compiler"),
        (swap_two_columns, "relative error of 0.0"),
        (give_nan, "relative error of nan"),
    ],
)
def test_where_they_cannot_be_used_torch_runs_and_one_warning_says_why(monkeypatch, algorithm, cause, reason):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (7, 5) if cause == "an old GPU" else (9, 0))
    if cause == "no Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "nemotron_h_vl.ops.packed_triton", raising=False)
    elif callable(cause):
        kernels = pytest.importorskip("nemotron_h_vl.ops.packed_triton", exc_type=ImportError)
        monkeypatch.setattr(kernels, "multiply", cause)
        monkeypatch.setattr(kernels, "decode", decode_in_torch)
    torch.manual_seed(0)
    tensors, decoded = quantize(torch.randn(32, 32), algorithm)
    matrix = (tensors["weight"], tensors["weight_scale"], tensors.get("weight_scale_2"))
    x = torch.randn(2, 32, dtype=torch.float32 if cause == "float32" else torch.bfloat16)
    random_state = torch.get_rng_state()
    with pytest.warns(UserWarning, match=f"slower torch code: .*{reason}") as caught:
        results = [packed_cuda.product(x, *matrix), packed_cuda.input_gradient(x, *matrix)]
    assert len(caught) == 1
    assert_relatively_close(results[0], x.float() @ decoded.T, 0.01)
    assert_relatively_close(results[1], x.float() @ decoded, 0.01)
    assert torch.equal(torch.get_rng_state(), random_state)


def decode_in_torch(weight, scale, scale_2, dtype):
    return packed_torch.input_gradient(torch.eye(len(weight)), weight, scale, scale_2).to(dtype)


@pytest.mark.gpu
def test_they_equal_float64_on_a_gpu(checks):
    pytest.importorskip("peft")
    assert too_large(checks.all_errors("cuda")) == {}


@pytest.mark.gpu
@both_formats
def test_they_run_on_the_gpu_of_their_input(checks, algorithm):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert packed_cuda.find_obstacle(torch.device("cuda", 1), torch.bfloat16, algorithm == "NVFP4") is None
    assert checks.layer_error(algorithm, torch.bfloat16, "cuda:1") <= 1


@pytest.mark.gpu
@both_formats
@pytest.mark.parametrize("tokens", [1, 32])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_captured_layer_gives_the_same_bits_at_each_replay(checks, algorithm, tokens, is_compiled):
    matrix = checks.draw_matrix(algorithm, 1024, 5120, "cuda")
    layer = checks.make_layer(*matrix)
    run = torch.compile(layer, fullgraph=True, dynamic=False) if is_compiled else layer
    x = torch.zeros(tokens, 5120, dtype=torch.bfloat16, device="cuda")
    run(x)  # compiling cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x)
    x.normal_()
    graph.replay()
    first = y.clone()
    graph.replay()
    assert torch.equal(y, first)
    assert checks.error(y, x, checks.exact(*matrix), roundings=int(tokens > 16)) <= 1


@pytest.mark.gpu
@both_formats
@pytest.mark.usefixtures("undecided")
def test_a_packed_model_decodes_on_the_kernels_in_its_graph(tmp_path, algorithm):
    tensors, plain = make_export(algorithm)
    model = AutoModelForCausalLM.from_pretrained(write(tmp_path, tensors), device_map="cuda", dtype=torch.float16)
    ids = text_ids(1, 30)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "FP8 and NVFP4")
        logits = logits_of(model, {"input_ids": ids.cuda()}, 3)
    assert slot_of(model).step is not None
    assert_relatively_close(logits, logits_of(plain, {"input_ids": ids}, 3, **EAGER), 0.03)
