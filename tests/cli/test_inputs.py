"""The commands read each file once, and under the limits that the checkpoint was saved with."""

import io
import json
import shutil

import pytest
from PIL import Image
from support import clip, parse_checkpoints, picture
from support.video_samples import write_video

from nemotron_h_vl.cli import reference
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.media.images import Picture
from nemotron_h_vl.media.video_files import VideoFile

SHORT = "--max-new-tokens=1"


def with_settings(folder, **settings):
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return f"--model={folder}"


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """The names of the classes that decoded something. The working directory has a.png and a.mp4."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\nAnd now?\n"))
    picture(0, 64, 64).save("a.png")
    write_video(tmp_path / "a.mp4", list(clip(0, 64, 64, 4)))
    seen = []
    for reader in (Picture, VideoFile):

        def noting(self, *args, read=reader.read):
            seen.append(type(self).__name__)
            return read(self, *args)

        monkeypatch.setattr(reader, "read", noting)
    return seen


@pytest.mark.parametrize("command", [["ask", "What?"], ["chat"]])
def test_each_file_is_decoded_once(published, reads, command):
    assert main([*command, "a.png", "a.mp4", f"--model={published}", SHORT]) == 0
    assert reads == ["Picture", "VideoFile"]


def test_tiles_decodes_once(reads):
    assert [main(["tiles", name, "--output=out.png"]) for name in ("a.png", "a.mp4")] == [0, 0]
    assert reads == ["Picture", "VideoFile"]


def test_reference_decodes_again_only_what_it_has_no_room_for(published, reads, tmp_path, monkeypatch):
    case = {"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]}
    (tmp_path / "cases.jsonl").write_text(f"{json.dumps(case)}\n" * 3)
    monkeypatch.setattr(reference, "KEPT_BYTES", 2.5 * 3 * 64 * 64 * 4)
    assert main(["reference", "cases.jsonl", "out.jsonl", f"--model={published}", SHORT]) == 0
    assert len(reads) == 3 + 1
    records = [json.loads(line)["top_logprobs"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert records == [records[0]] * 3


@pytest.mark.parametrize("command", [["ask", "What?", SHORT], ["chat", SHORT], ["tiles"]])
def test_a_checkpoints_limits_hold_whether_higher_or_lower(published, reads, tmp_path, capsys, command):
    folder = shutil.copytree(published, tmp_path / "model")
    model = with_settings(folder, max_frames=500, max_image_pixels=64 * 64, allow_paths_and_urls=False)
    assert main([*command, "a.mp4", model, "--num-frames=200"]) == 0

    reads.clear()
    Image.new("RGB", (65, 64)).save("b.png")
    assert main([*command, "b.png", model]) == 1
    assert "the limit is 4,096" in capsys.readouterr().err
    assert reads == []


def test_parse_follows_the_checkpoints_limits_unless_a_flag_overrides_them(reads, tmp_path, capsys):
    folder = parse_checkpoints.write_published(tmp_path / "model", parse_checkpoints.make_config())
    command = ["parse", "a.png", with_settings(folder, max_image_pixels=100), SHORT]
    assert main(command) == 1
    assert "the limit is 100" in capsys.readouterr().err
    assert main([*command, "--max-image-pixels=4096"]) == 0
