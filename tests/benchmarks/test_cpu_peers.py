"""What makes the CPU's table fair: the build of llama.cpp, and the bytes that the limit counts."""

import importlib

import pytest
from support import ROOT, checkpoints

NATIVE = "CPU : SSE3 = 1 | SSSE3 = 1 | AVX = 1 | AVX2 = 1 | F16C = 1 | FMA = 1 | LLAMAFILE = 1 | OPENMP = 1 | "


@pytest.fixture
def common(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.common.{name}")


@pytest.mark.parametrize(
    ("system_info", "capability", "missing"),
    [
        ("CPU : LLAMAFILE = 1 | OPENMP = 1 | REPACK = 1 | ", "AVX2", "AVX2"),
        (NATIVE.replace("AVX2 = 1", "AVX2 = 0"), "AVX2", "AVX2"),
        (NATIVE, "AVX512", "AVX512"),
        ("CPU : OPENMP = 1 | ", "DEFAULT", "NEON"),
    ],
)
def test_a_llama_cpp_without_this_cpus_vectors_is_refused(common, system_info, capability, missing):
    check_features = common("llama_peer").check_features
    with pytest.raises(SystemExit, match=f"built without {missing},"):
        check_features(system_info, capability)
    assert missing in check_features(f"{system_info}{missing} = 1 | ", capability)


@pytest.mark.parametrize(("algorithm", "bytes_a_weight"), [("FP8", 1), ("NVFP4", 9 / 16)])
def test_the_limit_counts_packed_bytes_and_no_embeddings(common, algorithm, bytes_a_weight):
    model = checkpoints.make_model().language_model
    want = 0
    for name, tensor in model.state_dict().items():
        if name.endswith("_proj.weight"):
            want += tensor.numel() * bytes_a_weight + 4
        elif "embeddings" not in name:
            want += tensor.numel() * 4
    assert common("memory_speed").bytes_of_a_step(common("packed_layers").packed_copy(model, algorithm)) == want
