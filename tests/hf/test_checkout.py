"""The checkout as a model repo. Two processes do all the loading, and the tests read what they report."""

import json
import runpy
import shutil

import pytest
from support import PACKAGE, ROOT, parse_checkpoints, run_python
from support.local_hub import local_hub
from support.saved_code import assert_self_contained, code_in, nano_results, parse_results
from transformers import AutoModel, AutoProcessor

from nemotron_h_vl.cli.main import main

SUBCLASS = """from .modeling_nemotron_h_vl import NemotronH_Nano_VL_V2


class Mine(NemotronH_Nano_VL_V2):
    pass
"""
ONLINE = """
import sys
from functools import partial

import transformers
from support.routes import TRUST, import_video_io, run_jobs, use_model, use_nano, use_parse


def load(auto, source, **options):
    return type(getattr(transformers, auto).from_pretrained(source, **TRUST, **options)).__name__


def edition(source, **options):
    return getattr(transformers.AutoConfig.from_pretrained(source, **TRUST, **options), "edition", "first")


class HideTimm:
    def find_spec(name, *_):
        if name == "timm":
            raise ModuleNotFoundError("No module named 'timm'", name=name)


def without_timm():
    sys.meta_path.insert(0, HideTimm)
    try:
        return load("AutoModel", "nano")
    finally:
        sys.meta_path.remove(HideTimm)


def probes():
    entries = [module for module in list(sys.modules.values()) if "class_finder" in getattr(module, "__dict__", ())]
    names = ("__path__", "__wrapped__", "__all__", "pytest_plugins", "NemotronH_Nano_VL_V2")
    return {"modules": len(entries), "found": [name for name in names for entry in entries if hasattr(entry, name)]}


def frame_rate():
    from PIL import Image

    return import_video_io("nano").frames_to_data_urls_with_metadata([Image.new("RGB", (8, 8))] * 3, 2)[1].fps


run_jobs({
    "without timm": (without_timm,),
    "nano by folder": (use_nano, "nano", "saved/nano by folder"),
    "parse by folder": (use_parse, "parse", "saved/parse by folder"),
    "nano by id": (use_nano, "example/nano", "saved/nano by id"),
    "parse by id": (use_parse, "example/parse", "saved/parse by id"),
    "second by folder": (edition, "second/nano"),
    "first by folder": (edition, "nano"),
    "second by revision": (partial(edition, revision="next", cache_dir="elsewhere"), "example/nano"),
    "second by code revision": (partial(edition, code_revision="next"), "example/nano"),
    "first by id": (edition, "example/nano"),
    "reference": (use_model, "weights", "saved/reference"),
    "subclass": (use_model, "subclass", "saved/subclass"),
    "no src by folder": (load, "AutoConfig", "bare"),
    "no src by id": (load, "AutoConfig", "example/bare"),
    "probes": (probes,),
    "video_io": (frame_rate,),
})
"""
OFFLINE = """
import transformers
from support.routes import TRUST, run_jobs, use_model, use_nano

run_jobs({
    "nano by id": (use_nano, "example/nano", "saved/offline"),
    "subclass": (use_model, "saved/subclass/model", "saved/subclass again"),
    "no src": (lambda: transformers.AutoConfig.from_pretrained("example/parse", **TRUST),),
})
"""


def make_checkout(folder, checkpoint):
    """This repository's root modules and source, with a tiny checkpoint beside them."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.py"))
    shutil.copytree(PACKAGE, folder / "src" / "nemotron_h_vl", ignore=shutil.ignore_patterns("__pycache__", "demo"))
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def work(tmp_path_factory, published):
    work = tmp_path_factory.mktemp("checkouts")
    nano = make_checkout(work / "nano", published)
    shutil.copy(ROOT / "chat_template.jinja", nano)
    for name in ("config.json", "preprocessor_config.json"):
        edit_json(nano / name, auto_map=json.loads((ROOT / name).read_text())["auto_map"])
    auto_map = json.loads((ROOT / "config.json").read_text())["auto_map"]

    theirs = parse_checkpoints.write_published(work / "published parse", parse_checkpoints.make_config())
    for auto in (AutoModel, AutoProcessor):
        auto.from_pretrained(theirs).save_pretrained(work / "saved parse")
    make_checkout(work / "parse", work / "saved parse")

    # The same root files in a folder of the same name, so that transformers takes the two for one module.
    second = shutil.copytree(nano, work / "second" / "nano")
    with (second / "src/nemotron_h_vl/nano/configuration_nemotron_h_vl.py").open("a") as file:
        file.write('NemotronH_Nano_VL_V2_Config.edition = "second"\n')

    shutil.copytree(nano, work / "bare", ignore=shutil.ignore_patterns("src"))
    weights = shutil.copytree(published, work / "weights")
    edit_json(weights / "config.json", auto_map={auto: f"example/nano--{name}" for auto, name in auto_map.items()})
    subclass = shutil.copytree(nano, work / "subclass")
    (subclass / "mine.py").write_text(SUBCLASS)
    edit_json(subclass / "config.json", auto_map=auto_map | {"AutoModel": "mine.Mine"})

    # A package of this name that is found first, in the working directory.
    (work / "nemotron_h_vl").mkdir()
    (work / "nemotron_h_vl" / "__init__.py").write_text("raise SystemExit('the installed package was imported')\n")
    return work


@pytest.fixture(scope="module")
def online(work):
    repos = {f"example/{name}": {"main": work / name} for name in ("nano", "parse", "bare")}
    repos["example/nano"]["next"] = work / "second" / "nano"
    with local_hub(repos) as environment:
        run_python("-c", ONLINE, cwd=work, **environment)
    return json.loads((work / "results.json").read_text())


@pytest.fixture(scope="module")
def offline(work, online):
    """With only what the first process downloaded, less Parse's source."""
    shutil.rmtree(work / "hf" / "modules")
    (source,) = work.glob("hf/hub/models--example--parse/snapshots/*/src")
    shutil.rmtree(source)
    run_python("-c", OFFLINE, cwd=work)
    return json.loads((work / "results.json").read_text())


@pytest.mark.slow
def test_the_checkout_as_a_model_repo(work, published, online, offline, subtests):
    """One test, so that the processes run once however the suite is shared out."""
    nano = nano_results(published)
    for route in ("by folder", "by id"):
        with subtests.test(f"Nano and Parse answer {route}, and save flat code"):
            assert online[f"nano {route}"] == nano
            assert online[f"parse {route}"] == parse_results()
            for folder in work.glob(f"saved/* {route}/*"):
                assert_self_contained(folder, "AutoConfig", "AutoModel", "AutoProcessor", "AutoImageProcessor")

    with subtests.test("it saves the bytes that the package saves, and so does export"):
        assert main(["export", str(work / "nano"), str(work / "exported")]) == 0
        assert code_in(work / "saved/nano by id/model") == code_in(work / "exported")
        assert_self_contained(work / "exported", "AutoConfig", "AutoModel", "AutoProcessor")
        assert not (work / "exported" / "src").exists()

    with subtests.test("each checkout and revision runs its own source"):
        editions = {job: result for job, result in online.items() if job.startswith(("first", "second"))}
        assert editions == {job: job.split()[0] for job in editions}
        assert list(work.glob("elsewhere/models--example--nano/snapshots/*/src"))

    with subtests.test("auto_map may name it from another folder, or name a subclass in it"):
        assert online["reference"]["class"] == "NemotronH_Nano_VL_V2"
        assert online["subclass"] == offline["subclass"] == online["reference"] | {"class": "Mine"}
        assert_self_contained(work / "saved/subclass/model", "AutoConfig", "AutoModel")

    with subtests.test("it loads offline once downloaded"):
        assert offline["nano by id"] == nano

    with subtests.test("what is missing is named"):
        for message in (online["no src by folder"], online["no src by id"], offline["no src"]):
            assert message.startswith("OSError")
            assert "src/nemotron_h_vl" in message
            assert "nemotron-h-vl export" in message
        assert "pip install timm" in online["without timm"]

    with subtests.test("probing an entry point finds nothing"):
        assert online["probes"]["modules"] >= 8
        assert online["probes"]["found"] == []

    with subtests.test("the root's video_io"):
        assert online["video_io"] == 2


def test_the_chat_templates_are_one_and_the_script_writes_it(tmp_path):
    runpy.run_path(str(ROOT / "scripts" / "write_repo_files.py"))["write"](tmp_path)
    folders = (tmp_path, ROOT, PACKAGE / "nano", PACKAGE / "demo" / "checkpoint")
    assert len({(folder / "chat_template.jinja").read_text() for folder in folders}) == 1
