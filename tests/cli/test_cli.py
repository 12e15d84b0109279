import io
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from support import ROOT, clip, picture
from support.video_samples import write_video

from nemotron_h_vl import demo
from nemotron_h_vl.checkpoints import finding
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.ops import native_library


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
    assert output.err.count(f"Loading {demo.CHECKPOINT}\n") == 1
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


@pytest.mark.parametrize("limited_by", ["machine", "container"])
def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_needed(tmp_path, monkeypatch, capsys, limited_by):
    shutil.copy(ROOT / "config.json", tmp_path)
    (limit := tmp_path / "memory.max").write_text("max\n" if limited_by == "machine" else "16000000000\n")
    memory = SimpleNamespace(available=16e9 if limited_by == "machine" else 500e9)
    monkeypatch.setattr("nemotron_h_vl.checkpoints.memory.CGROUP_MEMORY_LIMIT", limit)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(["ask", "What?", "--model", str(tmp_path)]) == 1
    assert "needs about 28.5 GB, and 16.0 GB of RAM is free" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such.png"], "'no-such.png': No such file"),
        ([__file__, "--model=demo"], "test_cli.py': it is neither an image nor a video"),
        ([str(demo.SCENE), "--max-image-pixels=99", "--model=demo"], "the limit is 99. Raise --max-image-pixels."),
        (
            [str(demo.SCENE), "--num-frames=200", "--model=demo"],
            "--num-frames is 200, and the limit is 128. Raise --max-frames.",
        ),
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


def test_info_names_the_cpu_kernels_or_says_why_there_are_none(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    monkeypatch.setattr(native_library, "LIBRARY", native_library.Library("avx512_vnni", None))
    monkeypatch.setattr(native_library, "AMX_LIBRARY", native_library.Library("amx", None))
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert "CPU kernels             avx512_vnni and amx\n" in shown
    assert "Mamba convolution       the CPU kernels, because" in shown

    monkeypatch.setattr(native_library, "LIBRARY", None)
    monkeypatch.setattr(native_library, "suitable_builds", lambda: ["avx2"])
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert "CPU kernels             none. They were not built" in shown
    assert "Mamba convolution       torch, because" in shown


@pytest.mark.gpu
def test_info_on_a_gpu_names_the_kernels(capsys):
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert "Mamba scan, step, norm  mamba-ssm\n" in shown
    assert "FP8 on a GPU            Triton\nNVFP4 on a GPU          Triton\n" in shown


@pytest.mark.parametrize(
    ("missing", "scan", "convolution"),
    [
        ([], "mamba-ssm\n", "causal-conv1d\n"),
        (["causal-conv1d"], "mamba-ssm\n", "Triton; torch with gradients, because causal-conv1d cannot"),
        (["mamba-ssm"], "torch, because mamba-ssm cannot", "causal-conv1d\n"),
        (["mamba-ssm", "causal-conv1d"], "torch, because mamba-ssm cannot", "torch, because causal-conv1d cannot"),
    ],
)
def test_info_says_which_kernels_a_gpu_lacks_and_how_to_get_them(monkeypatch, capsys, missing, scan, convolution):
    monkeypatch.setattr("nemotron_h_vl.cli.info.free_memory", lambda _: ("GPU memory", 8e10))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr("nemotron_h_vl.ops.packed_cuda._load_kernels", lambda: None)
    monkeypatch.setattr("nemotron_h_vl.ops.packed_cuda._try_kernels", lambda device, dtype, is_nvfp4: 0.5 * is_nvfp4)
    reasons = dict.fromkeys(missing, "ImportError: gone")
    for module in ("cli.info", "ops.mamba_cuda"):
        monkeypatch.setattr(f"nemotron_h_vl.{module}.missing_packages", lambda: reasons)
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    assert f"Mamba scan, step, norm  {scan}" in shown
    assert f"Mamba convolution       {convolution}" in shown
    assert "FP8 on a GPU            Triton\n" in shown
    assert "NVFP4 on a GPU          torch, because their kernels gave a relative error of 0.5" in shown
    for package in ("mamba-ssm", "causal-conv1d"):
        assert (f"{package} cannot be imported (ImportError: gone)" in shown) == (package in missing)
        assert (f"--no-build-isolation '{package}" in shown) == (package in missing)


@pytest.fixture
def film(drawing, tmp_path):
    scene = np.array(Image.open(drawing))
    return lambda suffix: str(write_video(tmp_path / f"film{suffix}", [np.roll(scene, n, axis=0) for n in range(20)]))


@pytest.mark.parametrize("suffix", [".mp4", ".gif"])
def test_ask_about_a_video(film, capsys, suffix):
    assert main(["ask", "What colour is the triangle?", "--model", "demo", film(suffix)]) == 0
    output = capsys.readouterr()
    assert (output.out, "1 video(s), 4 frame(s)" in output.err) == ("Red.\n", True)


def test_ask_keeps_typed_tokens_as_text_and_does_not_reason_about_video(drawing, film, capsys):
    assert main(["ask", "<image><image><video>", drawing, "--model", "demo", "--max-new-tokens=1"]) == 0
    assert main(["ask", "Why?", film(".mp4"), "--model", "demo", "--think"]) == 1
    assert "does not reason about video" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("command", [["ask", "What?"], ["chat"], ["tiles"]], ids=lambda command: command[0])
@pytest.mark.parametrize("name", ["empty.jpg", "cut.jpg", "cut.mp4", "cut.webm", "text.png", "cut.pdf"])
def test_a_bad_file_gets_one_line_before_any_weights_are_loaded(drawing, film, tmp_path, capsys, command, name):
    path = tmp_path / name
    if name == "cut.pdf":
        path.write_text("%PDF-1.4")
    elif name.startswith("cut"):
        whole = Path(drawing if name == "cut.jpg" else film(path.suffix)).read_bytes()
        path.write_bytes(whole[: len(whole) * 2 // 3])
    else:
        path.write_text("" if name == "empty.jpg" else "Some text")
    assert main([*command, str(path), "--model", "demo"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line


def type_in(monkeypatch, *lines, at_terminal):
    monkeypatch.setattr("sys.stdin", keyboard := io.StringIO("\n".join(lines) + "\n"))
    keyboard.isatty = lambda: at_terminal


def test_chat_attaches_files_along_the_way_and_survives_mistakes(drawing, film, tmp_path, monkeypatch, capsys):
    spaced = shutil.copy(drawing, tmp_path / "it's a drawing.jpg")
    lines = ["/attach absent.png", f"/attach {spaced}", "What colour is the circle?", "/oops", "", "What shape is red?"]
    lines += ["/reset", f"/attach '{film('.mp4')}'", "/think", "What?", "/no_think", "What colour is the triangle?"]
    type_in(monkeypatch, *lines, "/quit", "Never read", at_terminal=True)
    assert main(["chat", "--model", "demo"]) == 0
    output = capsys.readouterr()
    assert output.out.replace("> ", "") == "Blue.\nTriangle.\nRed.\n"
    assert [int(count) > 0 for count in re.findall(r"(\d+) reused", output.err)] == [False, True, False]
    assert len(re.findall("nemotron-h-vl: .*(absent.png|not a command|reason about video)", output.err)) == 3


def test_chat_sends_a_line_that_starts_with_a_space_as_text(monkeypatch, capsys):
    type_in(monkeypatch, " /reset", at_terminal=False)
    assert main(["chat", "--model", "demo", "--max-new-tokens=1"]) == 0
    assert "0 reused" in capsys.readouterr().err


def test_chat_takes_a_dragged_file_and_wildcards_and_survives_ctrl_c_at_the_prompt(drawing, monkeypatch, capsys):
    lines = [KeyboardInterrupt, f"/attach {drawing[:-6]}*", "/detach", f"'{drawing}' ", "What colour is the circle?"]
    type_in(monkeypatch, at_terminal=True)
    monkeypatch.setattr("builtins.input", Mock(side_effect=[*lines, EOFError]))
    assert main(["chat", "--model", "demo"]) == 0
    output = capsys.readouterr()
    assert (output.out, output.err.count("1 file(s)")) == ("Blue.\n", 2)


def test_ask_notices_a_missing_question(drawing, capsys):
    for rest in ([], [drawing], ["What is it?"]):
        assert main(["ask", drawing, *rest, "--model", "demo"]) == 1
        assert "is not a question" in capsys.readouterr().err


def test_a_scripted_chat_stops_at_a_mistake(monkeypatch, capsys):
    type_in(monkeypatch, "/attach absent.png", "What is it?", at_terminal=False)
    assert (main(["chat", "--model", "demo"]), capsys.readouterr().out) == (1, "")


def test_tiles_needs_no_model_and_draws_the_grid(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(finding, "snapshot_download", lambda *_, **__: pytest.fail("downloaded"))
    Image.new("RGB", (640, 480), "white").save(file := str(tmp_path / "a.png"))
    assert main(["tiles", file, "--output", str(tmp_path / "grid.png")]) == 0
    assert re.search("4 x 3.*\ntiles +13.*\ntokens +3328\n", capsys.readouterr().out)
    marked = np.array(Image.open(tmp_path / "grid.png"))[..., 1] == 0
    assert np.unique(np.round(np.flatnonzero(marked.all(axis=0)) / 160, 1)).tolist() == [0, 1, 2, 3, 4]
    assert np.unique(np.round(np.flatnonzero(marked.all(axis=1)) / 160, 1)).tolist() == [0, 1, 2, 3]
    assert main(["tiles", file, "--max-num-tiles", "6"]) == 0
    assert "1792" in capsys.readouterr().out
    assert [main(["tiles", file, "--output", output]) for output in (file, "a.txt", "absent/a.png")] == [1, 1, 1]


def test_tiles_shades_the_tokens_that_generate_drops(published, model, processor, tmp_path, capsys):
    (folder := tmp_path / "frames").mkdir()
    for number, frame in enumerate(128 + clip(0, 64, 64, 4) // 2):
        Image.fromarray(frame).save(folder / f"{number}.png")
    options = ["--model", str(published), "--video-pruning-rate=0.4", "--output", str(tmp_path / "kept.png")]
    assert main(["tiles", str(folder), *options]) == 0
    assert "tokens  16\nkept    9," in capsys.readouterr().out

    inputs, fed = processor(text="<video>", videos=folder, return_tensors="pt"), {}
    model.language_model.register_forward_pre_hook(lambda _, __, named: fed.update(named), with_kwargs=True)
    model.generate(**inputs, video_pruning_rate=0.4, max_new_tokens=1)
    sheet = Image.open(tmp_path / "kept.png").convert("L")
    centres = [(248 * frame + x, y) for frame in range(4) for y in (90, 210) for x in (68, 188)]
    kept = fed["_layout"].unmasked[inputs.input_ids == processor.video_token_id]
    assert [sheet.getpixel(centre) > 115 for centre in centres] == kept.bool().tolist()
