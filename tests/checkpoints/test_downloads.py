"""The commands on repos of a Hub on loopback, and then offline."""

import shutil

import huggingface_hub
import pytest
from support import parse_checkpoints, picture
from support.local_hub import local_hub
from transformers import AutoModel, AutoProcessor

from nemotron_h_vl import demo
from nemotron_h_vl.checkpoints import memory
from nemotron_h_vl.checkpoints.loading import NanoCheckpoint
from nemotron_h_vl.checkpoints.published import NANO
from nemotron_h_vl.cli.main import main

NOTICES = ["LICENSE", "NOTICE.txt", "THIRD_PARTY_NOTICES.md", "licence.pdf", "safety.md"]
UNREAD = ["results.json", "consolidated.safetensors", "vllm/config.json", "onnx/model.safetensors", "docs/LICENSE"]


def make_repo(folder):
    for name in (*NOTICES, *UNREAD):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def repos(tmp_path, monkeypatch):
    """Each repo's branches. A test adds to them."""
    repos = {NANO: {"main": make_repo(shutil.copytree(demo.CHECKPOINT, tmp_path / "nano"))}}
    with local_hub(repos) as environment:
        endpoint = environment["HF_ENDPOINT"]
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield repos


def go_offline():
    huggingface_hub.constants.HF_HUB_OFFLINE = True


def cached(tmp_path):
    (snapshot,) = (tmp_path / "cache").glob("*/snapshots/*")
    return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}


def test_ask_downloads_only_what_it_reads_and_then_works_offline(repos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(memory, "_free_ram", lambda: 64e9)
    command = ["ask", "What shape is red?", str(demo.SCENE), "--device=cpu"]
    assert main(command) == 0
    assert cached(tmp_path) == {path.name for path in demo.CHECKPOINT.iterdir()}
    go_offline()
    assert main(command) == 0
    assert capsys.readouterr().out == "Circle.\n" * 2


def test_an_export_has_real_files_and_every_notice(repos, tmp_path):
    assert main(["export", NANO, str(tmp_path / "out")]) == 0
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())
    assert [(tmp_path / "out" / name).read_text() for name in NOTICES] == NOTICES
    assert not cached(tmp_path) & set(UNREAD)


@pytest.mark.filterwarnings("default")
def test_what_from_pretrained_left_in_the_cache_is_enough_offline(repos, tmp_path, capsys):
    folder = parse_checkpoints.write_published(tmp_path / "parse", parse_checkpoints.make_config())
    repos["owner/parse"] = {"main": make_repo(folder)}
    huggingface_hub.snapshot_download("owner/parse", allow_patterns="config.json")  # as for shards, it lists the repo
    AutoModel.from_pretrained("owner/parse")
    AutoProcessor.from_pretrained("owner/parse")
    go_offline()
    picture(0, 64, 64).save(tmp_path / "page.png")
    options = ["--model=owner/parse", "--max-new-tokens=2", f"--output={tmp_path}"]
    assert main(["parse", str(tmp_path / "page.png"), *options]) == 0
    assert main(["export", "owner/parse", str(tmp_path / "out")]) == 0
    assert "Not all the licence and notice files of owner/parse" in capsys.readouterr().err


def test_a_revision_is_followed_by_every_file(repos, published, tmp_path, capsys):
    repos[NANO]["tiny"] = published
    assert main(["export", NANO, str(tmp_path / "out"), "--revision=tiny"]) == 0
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == (published / "model.safetensors").read_bytes()
    assert main(["tiles", str(demo.SCENE), f"--model={NANO}", "--revision=absent"]) == 1
    assert main(["ask", "What?", "--model=demo", "--revision=tiny"]) == 1
    assert "only a repo has revisions. Leave out --revision tiny." in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["ask", "What?", "--revision=tiny"])


def test_the_weights_come_from_the_commit_of_the_config(repos, published):
    checkpoint = NanoCheckpoint(NANO)
    repos[NANO] = {"main": published, "before": repos[NANO]["main"]}
    (file,) = checkpoint.fetch_weights()
    assert file.read_bytes() == (demo.CHECKPOINT / "model.safetensors").read_bytes()
