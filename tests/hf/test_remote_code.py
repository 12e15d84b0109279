"""Whatever saves writes flat modules that load without the package."""

import importlib
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support import ROOT, checkpoints, parse_checkpoints, put_in_hub_cache, routes, run_python, text_ids
from support.modelopt_exports import make_export, settings, write
from support.saved_code import assert_self_contained, auto_map_of, code_in, nano_results, parse_results
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModel, Trainer, TrainingArguments

from nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.cli.main import main

MODEL = ("AutoConfig", "AutoModel")
PROCESSOR = ("AutoProcessor", "AutoImageProcessor")
USER_MODULE = """from nemotron_h_vl import (
    NemotronH_Nano_VL_V2 as Nano,
    NemotronNanoVLV2Processor,
)


class Doubled(Nano):
    def forward(self, *args, **kwargs):
        from nemotron_h_vl.nano.tiling import choose_grid, tokens_per_tile  # é

        output = super().forward(*args, **kwargs)
        output.logits = output.logits * 2
        return output


class MyProcessor(NemotronNanoVLV2Processor):
    pass
"""
WITHOUT_THE_PACKAGE = """
import json, sys
from pathlib import Path

sys.modules["nemotron_h_vl"] = None
from support import routes

jobs = json.loads(Path("jobs.json").read_text())
routes.run_jobs({name: (getattr(routes, function), *rest) for name, (function, *rest) in jobs.items()})
"""


@pytest.fixture
def things(model, processor):
    """One object of each class that saves, and the Auto classes that should then work."""
    parse = parse_checkpoints.make_model()
    pages = parse_checkpoints.make_processor()
    return {
        "config": (model.config, ["AutoConfig"]),
        "model": (model, [*MODEL, "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM"]),
        "encoder config": (model.vision_model.config, ["AutoConfig"]),
        "encoder": (model.vision_model, MODEL),
        "image processor": (processor.image_processor, PROCESSOR),
        "processor": (processor, PROCESSOR),
        "parse config": (parse.config, ["AutoConfig"]),
        "parse model": (parse, MODEL),
        "parse image processor": (pages.image_processor, PROCESSOR),
        "parse processor": (pages, PROCESSOR),
    }


@pytest.fixture
def uploads(monkeypatch, tmp_path):
    """Takes the place of the Hub's API. Each commit becomes a folder named after its repo."""

    def create_commit(self, repo_id, operations, **_):
        (tmp_path / repo_id).mkdir(parents=True, exist_ok=True)
        for operation in operations:
            shutil.copy(operation.path_or_fileobj, tmp_path / repo_id / operation.path_in_repo)

    api = huggingface_hub.HfApi
    monkeypatch.setattr(api, "create_repo", lambda self, repo_id, **_: SimpleNamespace(repo_id=repo_id))
    monkeypatch.setattr(api, "create_commit", create_commit)
    monkeypatch.setattr(ModelCard, "load", lambda *_, **__: ModelCard("---\nlicense: other\n---\n"))
    return tmp_path


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    def make(text=USER_MODULE, name="mine"):
        (tmp_path / "project").mkdir(exist_ok=True)
        (tmp_path / "project" / f"{name}.py").write_text(text, encoding="utf-8")
        monkeypatch.syspath_prepend(tmp_path / "project")
        names.append(name)
        return importlib.import_module(name)

    names = []
    yield make
    for name in names:
        del sys.modules[name]


@pytest.fixture
def shard(tmp_path):
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    dist.destroy_process_group()


def test_every_class_saves_and_uploads_its_code(things, uploads, tmp_path):
    for name, (thing, auto_classes) in things.items():
        saved = tmp_path / "saved" / name
        thing.save_pretrained(saved)
        assert_self_contained(saved, *auto_classes)
        thing.push_to_hub(f"pushed/{name}")
        thing.save_pretrained(str(saved), push_to_hub=True, repo_id=f"over/{name}")
        assert code_in(uploads / "pushed" / name) == code_in(uploads / "over" / name) == code_in(saved)


def test_each_model_saves_only_its_own_code(things, tmp_path):
    for name, foreign in (("parse model", "mamba"), ("parse processor", "video"), ("model", "parse")):
        things[name][0].save_pretrained(tmp_path / name)
        assert [file for file in code_in(tmp_path / name) if foreign in file] == []


def test_another_process_than_the_main_one_writes_no_code(model, tmp_path):
    model.save_pretrained(tmp_path, False)
    assert code_in(tmp_path) == {}


def test_trainer_saves_the_code_with_each_checkpoint(model, processor, tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in text_ids(2, 8)]
    options = TrainingArguments(tmp_path, max_steps=1, save_steps=1, use_cpu=True, report_to=[])
    collate = transformers.default_data_collator
    Trainer(model, options, collate, rows, processing_class=processor).train()
    assert_self_contained(tmp_path / "checkpoint-1", *MODEL, *PROCESSOR)


@pytest.mark.parametrize("kind", ["model", "encoder", "subclass"])
def test_a_model_that_fsdp_has_wrapped_saves_what_it_did_before(kind, published, user_module, shard, tmp_path):
    model_class = user_module().Doubled if kind == "subclass" else NemotronH_Nano_VL_V2
    folders = []
    for wrap in (lambda model: model, shard):
        model = model_class.from_pretrained(published)
        if kind == "encoder":
            model = model.vision_model
        weights = model.state_dict()
        folders.append(tmp_path / str(len(folders)))
        wrap(model).save_pretrained(folders[-1], state_dict=weights)
    plain, wrapped = folders
    assert type(model).__name__.startswith("FSDP")
    assert code_in(wrapped) == code_in(plain)
    assert auto_map_of(wrapped) == auto_map_of(plain)


def test_a_distributed_checkpoint_uploads_the_code(model, shard, uploads, tmp_path):
    if not hasattr(transformers.distributed.mixin, "consolidate_distributed_checkpoint"):
        pytest.skip("this release of transformers does not consolidate shards for an upload")
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    # What loading with this `distributed_config` leaves, which would take two processes.
    model.config.distributed_config = transformers.distributed.DistributedConfig(fsdp_size=2)
    model._device_mesh = init_device_mesh("cpu", (1,))
    shard(model).save_pretrained(tmp_path / "shards", distributed_checkpoint=True, push_to_hub=True, repo_id="a/b")
    assert_self_contained(uploads / "a" / "b", *MODEL)
    (uploaded,) = (uploads / "a" / "b").glob("*.safetensors")
    torch.testing.assert_close(load_file(uploaded), weights, rtol=0, atol=0)


@pytest.mark.parametrize("line", ["import nemotron_h_vl", "from nemotron_h_vl import register"])
def test_a_module_that_needs_the_package_is_saved_as_it_is_with_a_warning(line, user_module, published, tmp_path):
    model = user_module(f"{line}\n{USER_MODULE}").Doubled.from_pretrained(published)
    with pytest.warns(UserWarning, match=f"mine.py loads only where nemotron-h-vl is installed, because of `{line}`"):
        model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "mine.py").read_bytes() == (tmp_path / "project" / "mine.py").read_bytes()


def test_a_module_with_the_name_of_one_of_ours_is_refused(user_module, published, tmp_path):
    model = user_module(name="modeling_radio").Doubled.from_pretrained(published)
    with pytest.raises(ValueError, match=r"both be saved as modeling_radio\.py"):
        model.save_pretrained(tmp_path / "saved")


def test_a_class_that_cannot_be_imported_is_saved_as_its_base_with_a_warning(published, tmp_path):
    class Local(NemotronH_Nano_VL_V2):
        pass

    with pytest.warns(UserWarning, match="Local cannot be saved, so the folder will load as NemotronH_Nano_VL_V2"):
        Local.from_pretrained(published).save_pretrained(tmp_path)
    assert_self_contained(tmp_path, *MODEL)
    assert Path(__file__).name not in code_in(tmp_path)


@pytest.mark.slow
def test_what_is_saved_loads_without_the_package_and_saves_the_same_again(published, user_module, tmp_path, subtests):
    """One process loads them all, because starting one takes longer than any of the loads."""
    nano = shutil.copytree(published, tmp_path / "published nano")
    shutil.copy(ROOT / "chat_template.jinja", nano)  # the published tokenizer has a template that gives this text
    parse = parse_checkpoints.write_published(tmp_path / "published parse", parse_checkpoints.make_config())
    assert routes.use_nano(str(nano), tmp_path / "nano") == nano_results(published, "nemotron_h_vl")
    assert routes.use_parse(str(parse), tmp_path / "parse") == parse_results("nemotron_h_vl")
    assert main(["export", str(parse), str(tmp_path / "parse" / "export")]) == 0

    mine = user_module()
    mine.Doubled.from_pretrained(published).save_pretrained(tmp_path / "subclass" / "doubled")
    mine.MyProcessor.from_pretrained(published).save_pretrained(tmp_path / "subclass" / "doubled")
    assert_self_contained(tmp_path / "subclass" / "doubled", *MODEL, *PROCESSOR)
    plain = checkpoints.make_model()
    plain.vision_model.save_pretrained(tmp_path / "encoder" / "model")
    plain.vision_model.normalizes = True
    tensors, decoded = make_export("NVFP4")
    packed = AutoModel.from_pretrained(write(tmp_path / "published nvfp4", tensors, beside=settings("NVFP4")))
    packed.save_pretrained(tmp_path / "nvfp4" / "model", max_shard_size="200KB")

    def gives(name, result):
        return {"class": name, "result": pytest.approx(list(result), abs=1e-4)}

    doubled = gives("Doubled", (2 * logit for logit in routes.probe(plain)))
    cases = {
        "nano/model": ("use_nano", nano_results(published)),
        "nano/pipeline": ("use_nano", nano_results(published)),
        "parse/model": ("use_parse", parse_results()),
        "parse/pipeline": ("use_parse", parse_results()),
        "parse/export": ("use_parse", parse_results()),
        "encoder/model": ("use_model", gives("RADIOModel", routes.probe(plain.vision_model))),
        "nvfp4/model": ("use_model", gives("NemotronH_Nano_VL_V2", routes.probe(decoded))),
        "subclass/doubled": ("use_model", doubled),
    }
    jobs = {}
    for name, (function, _) in cases.items():
        put_in_hub_cache((tmp_path / name).iterdir(), tmp_path, f"example/{name.replace('/', '-')}")
        jobs[f"{name} by folder"] = (function, name, f"again/{name} by folder")
        jobs[f"{name} by id"] = (function, f"example/{name.replace('/', '-')}", f"again/{name} by id")
    jobs["other Auto class"] = ("use_model", "subclass/doubled", "again/other", "AutoModelForCausalLM")
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    run_python("-c", WITHOUT_THE_PACKAGE, cwd=tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())

    assert results.pop("other Auto class") == doubled
    for job, result in results.items():
        with subtests.test(job):
            name = job.split()[0]
            assert result == cases[name][1]
            for again in (tmp_path / "again" / job).iterdir():
                assert_self_contained(again, *auto_map_of(again))
                assert code_in(again).items() <= code_in(tmp_path / name).items()
    for name, source in (("nano/model", nano), ("parse/model", parse)):
        saved = load_file(tmp_path / "again" / f"{name} by id" / "model" / "model.safetensors")
        torch.testing.assert_close(saved, load_file(source / "model.safetensors"), rtol=0, atol=0)
    assert json.loads((tmp_path / "again/nvfp4/model by id/model/hf_quant_config.json").read_text()) == settings(
        "NVFP4"
    )
