"""Which checkpoint, device and dtype the commands take, on machines that are pretended."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from support import ROOT, parse_checkpoints
from support.modelopt_exports import make_export, write

from nemotron_h_vl import NemotronH_Nano_VL_V2, demo
from nemotron_h_vl.checkpoints import finding, memory
from nemotron_h_vl.checkpoints.choice import choose_checkpoint
from nemotron_h_vl.checkpoints.loading import NanoCheckpoint, ParseCheckpoint
from nemotron_h_vl.cli.main import main

REPO = "nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-"


@pytest.fixture
def machine(monkeypatch):
    """Sizes are in GB."""

    def pretend(ram, gpus=(), apple=None):
        monkeypatch.setattr(memory, "_free_ram", lambda: ram * 1e9)
        monkeypatch.setattr("torch.cuda.is_available", lambda: bool(gpus))
        monkeypatch.setattr("torch.cuda.device_count", lambda: len(gpus))
        monkeypatch.setattr("torch.cuda.mem_get_info", lambda index: (gpus[index] * 1e9, None))
        monkeypatch.setattr("torch.backends.mps.is_available", lambda: apple is not None)
        monkeypatch.setattr("torch.mps.recommended_max_memory", lambda: apple * 1e9)

    return pretend


@pytest.mark.parametrize(
    ("hardware", "flags", "suffix", "device"),
    [
        ({"ram": 8, "gpus": [28.6]}, {}, "BF16", "cuda"),
        ({"ram": 64, "gpus": [28.4]}, {}, "FP8", "cuda"),
        ({"ram": 64, "gpus": [16]}, {}, "NVFP4-QAD", "cuda"),
        ({"ram": 64, "gpus": [16, 16]}, {}, "BF16", "cuda"),
        ({"ram": 64, "gpus": [16, 24]}, {"device": "cuda:1"}, "FP8", "cuda:1"),
        ({"ram": 64, "gpus": [40]}, {"dtype": "float32"}, "FP8", "cuda"),
        ({"ram": 16, "gpus": [8]}, {}, "NVFP4-QAD", "cpu"),
        ({"ram": 64, "gpus": [80]}, {"device": "cpu"}, "BF16", "cpu"),
        ({"ram": 24}, {}, "NVFP4-QAD", "cpu"),
        ({"ram": 60, "apple": 48}, {}, "BF16", "mps"),
        ({"ram": 20, "apple": 22}, {}, "NVFP4-QAD", "cpu"),
    ],
)
def test_the_choice(machine, hardware, flags, suffix, device):
    machine(**hardware)
    assert choose_checkpoint(**flags) == (REPO + suffix, device)


@pytest.mark.parametrize("command", [["ask", "What?"], ["chat"]])
def test_a_command_says_which_why_and_how_large_before_it_downloads(machine, monkeypatch, capsys, command):
    machine(ram=20)
    monkeypatch.setattr(finding, "snapshot_download", download := Mock(side_effect=ConnectionError("No network")))
    assert main(command) == 1
    said, *failure = capsys.readouterr().err.splitlines()
    assert download.call_args.args == (f"{REPO}NVFP4-QAD",)
    assert said == (
        f"Using {REPO}NVFP4-QAD (10.6 GB to download once) on cpu: 20.0 GB of RAM is free (BF16 needs 28.5 GB, "
        "NVFP4 needs 12.7 GB)."
    )
    assert "cannot be downloaded" in failure[0]
    assert "--model demo" in failure[-1]


@pytest.mark.parametrize(
    ("hardware", "flags", "message"),
    [
        ({"ram": 8, "gpus": [6]}, [], "6.0 GB of GPU memory is free (BF16 needs 28.5 GB, FP8 needs 17.5 GB"),
        ({"ram": 64, "gpus": [6]}, ["--device=cuda"], "pass --device cpu,"),
        (
            {"ram": 64, "gpus": [80]},
            ["--device=cuda:1"],
            "no --device cuda:1 here. This build of torch finds cpu, cuda",
        ),
        ({"ram": 64}, ["--device=mps", "--model=demo"], "no --device mps here"),
    ],
)
def test_a_machine_that_cannot_run_it_downloads_nothing(machine, monkeypatch, capsys, hardware, flags, message):
    machine(**hardware)
    monkeypatch.setattr(finding, "snapshot_download", download := Mock())
    assert main(["ask", "What?", *flags]) == 1
    assert message in capsys.readouterr().err
    download.assert_not_called()


@pytest.mark.parametrize(
    ("hardware", "named"),
    [
        ({"ram": 8}, []),
        ({"ram": 16}, ["VL-NVFP4-QAD", "--quantize nvfp4"]),
        ({"ram": 40, "gpus": [20]}, ["VL-FP8", "VL-NVFP4-QAD", "--quantize fp8", "--quantize nvfp4", "--device cpu"]),
    ],
)
def test_a_memory_error_names_what_would_fit(machine, tmp_path, capsys, hardware, named):
    machine(**hardware)
    shutil.copy(ROOT / "config.json", tmp_path)
    assert main(["ask", "What?", f"--model={tmp_path}"]) == 1
    offers = [line for line in capsys.readouterr().err.splitlines() if "would fit" in line]
    assert len(offers) == len(named)
    assert all(name in offer for name, offer in zip(named, offers, strict=True))


def test_a_gpu_that_runs_out_names_the_smaller_checkpoints(machine, tmp_path):
    machine(ram=8, gpus=[18])
    shutil.copy(ROOT / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(MemoryError) as caught, NanoCheckpoint(str(tmp_path)).explaining_memory("Ask for less."):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert str(caught.value).splitlines() == [
        "The GPU ran out of memory. Ask for less.",
        f"{REPO}NVFP4-QAD would fit: it needs about 12.7 GB.",
    ]


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ("nemotron_h_vl.NemotronH_Nano_VL_V2.from_pretrained", "The machine ran out of memory. Close other programs."),
        ("nemotron_h_vl.NemotronH_Nano_VL_V2.generate", "The machine ran out of memory. Lower --max-num-tiles"),
        ("transformers.AutoProcessor.from_pretrained", "The memory ran out. Close other programs"),
    ],
)
@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_running_out_of_ram_is_explained_wherever_it_happens(monkeypatch, capsys, stage, message, allocate):
    monkeypatch.setattr(stage, lambda *_, **__: allocate(2**60))
    assert main(["ask", "What?", "--model=demo", "--device=cpu"]) == 1
    assert message in capsys.readouterr().err


def test_a_page_that_runs_out_of_ram_says_so(tmp_path, monkeypatch, capsys):
    folder = parse_checkpoints.write_published(tmp_path, parse_checkpoints.make_config())
    monkeypatch.setattr("nemotron_h_vl.RadioMBartPrefixForCausalLM.generate", lambda *_, **__: bytearray(2**60))
    assert main(["parse", str(demo.SCENE), f"--model={folder}", f"--output={tmp_path}"]) == 1
    assert "page 1: The memory ran out." in capsys.readouterr().err


def test_apples_gpu_is_used_only_for_what_can_run_there(machine, published, tmp_path, monkeypatch):
    machine(ram=8, apple=6)
    monkeypatch.setattr(NemotronH_Nano_VL_V2, "from_pretrained", load := Mock())
    NanoCheckpoint(str(published)).load_model()
    assert load.call_args.kwargs["device_map"] == "mps"

    packed = str(write(tmp_path, make_export("NVFP4")[0]))
    assert NanoCheckpoint(packed).device == "cpu"
    with pytest.raises(ValueError, match="cannot run with device='mps': it is quantised"):
        NanoCheckpoint(packed, device="mps").check_memory()
    machine(ram=8, apple=0.0001)
    assert NanoCheckpoint(str(published)).device == "cpu"


def test_the_flags_reach_the_model(machine, monkeypatch, capsys):
    load = Mock(wraps=NemotronH_Nano_VL_V2.from_pretrained)
    monkeypatch.setattr(NemotronH_Nano_VL_V2, "from_pretrained", load)
    assert main(["ask", "What shape is red?", str(demo.SCENE), "--model=demo", "--dtype=bfloat16", "--device=cpu"]) == 0
    assert (load.call_args.kwargs["dtype"], capsys.readouterr().out) == (torch.bfloat16, "Circle.\n")

    machine(ram=8, gpus=[8, 8])
    monkeypatch.setattr(NemotronH_Nano_VL_V2, "from_pretrained", load := Mock())
    for device, device_map in ((None, "sequential"), ("cuda:1", "cuda:1"), ("cpu", None)):
        NanoCheckpoint("demo", device=device).load_model()
        assert load.call_args.kwargs["device_map"] == device_map


def test_parse_is_weighed_in_the_dtype_that_it_will_have(tmp_path):
    config = parse_checkpoints.make_config()
    config.dtype = torch.bfloat16
    folder = str(parse_checkpoints.write_published(tmp_path, config))
    for dtype in (None, "bfloat16"):
        checkpoint = ParseCheckpoint(folder, device="cpu", dtype=dtype)
        model = checkpoint.load_model()
        assert model.dtype == getattr(torch, dtype or "float32")
        assert checkpoint.footprint("cpu").weights == sum(parameter.nbytes for parameter in model.parameters())
