import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from support import ROOT, picture, put_in_hub_cache, run_python

from nemotron_h_vl import demo
from nemotron_h_vl.cli import loading
from nemotron_h_vl.cli.main import DEFAULT_MODEL, main

COMMAND = ("-c", "from nemotron_h_vl.cli.main import main; raise SystemExit(main())")


@pytest.fixture
def drawing(tmp_path):
    """Not made by the demo's own scene code, and several times as large."""
    image = Image.new("RGB", (640, 400), "white")
    ImageDraw.Draw(image).ellipse((40, 80, 280, 320), "blue")
    ImageDraw.Draw(image).polygon([(480, 70), (600, 310), (360, 310)], "red")
    image.save(tmp_path / "drawing.jpg")
    return str(tmp_path / "drawing.jpg")


@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ask_prints_only_the_answer_to_stdout(drawing, capsys, device):
    assert main(["ask", "What colour is the triangle?", drawing, "--model", "demo"]) == 0
    output = capsys.readouterr()
    assert output.out == "Red.\n"
    assert "1 image(s)" in output.err
    assert device == "any" or "on cuda" in output.err


def test_ask_thinks_first(drawing, capsys):
    torch.manual_seed(0)
    assert main(["ask", "What shape is blue?", drawing, "--model", "demo", "--think"]) == 0
    assert capsys.readouterr().out == "<think>\nI see a blue circle and a red triangle.\n</think>\n\nCircle.\n"


def test_ask_follows_its_limits_and_says_when_the_answer_is_cut(published, tmp_path, capsys):
    picture(0, 320, 240).save(file := str(tmp_path / "a.png"))
    assert main(["ask", "?", file, file, "--model", str(published), "--max-num-tiles=6", "--max-new-tokens=3"]) == 0
    report = capsys.readouterr().err
    assert all(part in report for part in ("2 image(s), 14 tile(s)", "3 tokens", "cut off"))


def test_ask_by_repo_id(drawing, tmp_path):
    put_in_hub_cache(demo.CHECKPOINT.iterdir(), tmp_path, DEFAULT_MODEL)
    assert run_python(*COMMAND, "ask", "What colour is the circle?", drawing, cwd=tmp_path).stdout == "Blue.\n"


def test_a_model_that_cannot_be_downloaded(drawing, tmp_path):
    done = run_python(*COMMAND, "ask", "What?", drawing, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{DEFAULT_MODEL} cannot be downloaded" in done.stderr
    assert "--model demo" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("limited_by", ["machine", "container"])
def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_needed(tmp_path, monkeypatch, capsys, limited_by):
    shutil.copy(ROOT / "config.json", tmp_path)
    (limit := tmp_path / "memory.max").write_text("max\n" if limited_by == "machine" else "16000000000\n")
    memory = SimpleNamespace(available=16e9 if limited_by == "machine" else 500e9)
    monkeypatch.setattr(loading, "CGROUP_MEMORY_LIMIT", limit)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(["ask", "What?", "--model", str(tmp_path)]) == 1
    assert "needs about 28.5 GB, and 16.0 GB of RAM is free" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such.png"], "Cannot read the image 'no-such.png'"),
        ([__file__], "not an image"),
        (["--model", "./no-such"], "not a folder"),
        (["--model", str(ROOT / "tests")], "no config.json"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(["ask", "What?", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("limit", ["0", "-1", "2.5"])
def test_a_bad_tile_limit_is_a_usage_error(limit, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["ask", "What?", f"--max-num-tiles={limit}"])
    assert "integer of 1 or more" in capsys.readouterr().err


def test_info_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in (transformers.__version__, "CPU", "mamba-ssm needs a CUDA device"))


@pytest.mark.gpu
def test_info_on_a_gpu_names_the_kernels_or_how_to_get_them(monkeypatch, capsys):
    assert main(["info"]) == 0
    assert "Mamba convolution       causal-conv1d\n" in capsys.readouterr().out
    for module in ("cli.info", "mamba_cuda"):
        monkeypatch.setattr(f"nemotron_h_vl.{module}.missing_packages", lambda: {"causal-conv1d": "ImportError: gone"})
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("torch, because causal-conv1d cannot", "ImportError: gone", "pip install"))
