"""What the commands show while a CPU works, and text and paths as Windows passes them."""

import errno
import io
import re
import shutil
from unittest.mock import Mock

import pytest
import torch
from support import picture

from nemotron_h_vl import NemotronH_Nano_VL_V2, demo
from nemotron_h_vl.chat.streaming import Delta
from nemotron_h_vl.cli import printing, typed_lines, waiting
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.cli.typed_lines import file_names, is_dragged_file, read_lines


def count_hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.parametrize("command", [["ask", "What?"], ["chat"]])
def test_a_cpu_names_the_tiles_before_loading_and_shows_progress(published, tmp_path, monkeypatch, capsys, command):
    monkeypatch.setattr(waiting, "BAR_DELAY", 0)
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\n"))
    picture(0, 128, 128).save(tmp_path / "a.png")
    options = [f"--model={published}", "--device=cpu", "--max-new-tokens=3", "--max-num-tiles=4"]
    assert main([*command, str(tmp_path / "a.png"), *options]) == 0
    shown = capsys.readouterr().err
    order = r"The image has 5 tiles\. On a CPU, a lower --max-num-tiles.*Loading.*Encoding 5 tile.*Reading \d+ tokens: "
    assert re.search(order, shown, re.DOTALL)


def test_the_bars_count_every_layer_and_decoding_has_none(model, processor, monkeypatch):
    bars = []
    make_bar = waiting.tqdm
    monkeypatch.setattr(waiting, "tqdm", lambda **options: bars.append(make_bar(**options)) or bars[-1])
    waiting.PromptProgress(model)
    model.generate(**processor(picture(0, 64, 64), "<image>?", return_tensors="pt"), max_new_tokens=3)
    assert [(bar.n, bar.total) for bar in bars] == [(2, 2), (8, 8)]


def test_a_gpu_gets_no_hooks(model, monkeypatch):
    monkeypatch.setattr(NemotronH_Nano_VL_V2, "device", torch.device("cuda"))
    waiting.PromptProgress(model)
    assert count_hooks(model) == 0


@pytest.mark.parametrize(("chosen", "written"), [(None, "é → b\n".encode()), ("cp1252", b"\xe9 \\u2192 b\n")])
def test_an_answer_survives_a_pipe_in_a_code_page(monkeypatch, chosen, written):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    if chosen:
        monkeypatch.setenv("PYTHONIOENCODING", chosen)
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", newline="\n")
    monkeypatch.setattr("sys.stdout", pipe)
    add = printing.TextPrinter.add
    monkeypatch.setattr(printing.TextPrinter, "add", lambda self, _: add(self, Delta(answer="é → b")))
    assert main(["ask", "What?", "--model=demo", "--max-new-tokens=1"]) == 0
    assert pipe.buffer.getvalue() == written


def test_a_full_disk_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("PIL.Image.Image.save", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert main(["tiles", str(demo.SCENE), f"--output={tmp_path / 'grid.png'}"]) == 1
    assert "The disk is full" in capsys.readouterr().err


def test_piped_lines_are_read_as_utf_8_or_else_in_the_code_page(monkeypatch):
    content = "\ufeffé → ŝ\n".encode() + "café\n".encode("cp1252")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content), "cp1252", "surrogateescape"))
    assert list(read_lines(interactive=False)) == ["é → ŝ", "café"]


def test_a_backslash_separates_folders_on_windows_and_escapes_elsewhere(monkeypatch):
    monkeypatch.setattr(typed_lines, "IS_WINDOWS", True)
    typed = r'C:\pics\a.png "C:\my pics\#1.png" \\server\share\b.png'
    assert file_names(typed) == [r"C:\pics\a.png", r"C:\my pics\#1.png", r"\\server\share\b.png"]
    monkeypatch.setattr(typed_lines, "IS_WINDOWS", False)
    assert file_names(r"my\ pics/a.png b.png") == ["my pics/a.png", "b.png"]


def test_a_dragged_file_may_be_quoted_or_escaped(tmp_path):
    path = str(shutil.copy(demo.SCENE, tmp_path / "my scene.png"))
    assert all(map(is_dragged_file, [path, f'"{path}"', path.replace(" ", "\\ ")]))
    assert not any(map(is_dragged_file, [f"{path} isn't there", "/no/such.png", "What?"]))
