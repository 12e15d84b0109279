"""What the release promised: its interface keeps working, and what it saved keeps opening.

The release's own code wrote data/release_0_1, through scripts/record_release.py. Never write it again with later code.
"""

import http.server
import importlib
import inspect
import json
import shutil
import subprocess
import threading
from operator import attrgetter

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from support import ROOT, assert_close, chat_inputs, clip, picture, run_python, says, use_saved_code
from transformers import AutoModel, AutoProcessor, PreTrainedConfig

from nemotron_h_vl.cli.main import main

RELEASE = ROOT / "tests" / "data" / "release_0_1"
RELEASED_COMMIT = "6457978"
LOGITS = load_file(RELEASE / "logits.safetensors")
API = json.loads((RELEASE / "api.json").read_text())
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def load(folder):
    return AutoModel.from_pretrained(folder, dtype=torch.float32), AutoProcessor.from_pretrained(folder)


def last_logits(model, inputs):
    return model(**inputs).logits[0, -4:]


def image_inputs(processor):
    return chat_inputs(processor, [says("user", {"type": "image", "image": picture(0, 250, 190)}, "Describe.")])


def test_nano_gives_the_recorded_logits():
    model, processor = load(RELEASE / "nano")
    assert_close(last_logits(model, image_inputs(processor)), LOGITS["image"])
    video = processor(text="<video>?", videos=clip(0, 40, 30, 4), fps=1, return_tensors="pt")
    assert_close(last_logits(model, video), LOGITS["video"])


def test_parse_gives_the_recorded_logits():
    model, processor = load(RELEASE / "parse")
    inputs = processor(picture(0, 150, 70), processor.default_prompt, return_tensors="pt")
    assert_close(last_logits(model, inputs), LOGITS["page"])


def settings_in(content, path=""):
    """Each value of nested settings, under its dotted name."""
    if not isinstance(content, dict):
        return {path: content}
    found = {}
    for name, value in content.items():
        if name != "transformers_version":
            found |= settings_in(value, f"{path}.{name}")
    return found


def default_of(key):
    """Some releases of transformers leave the defaults of their own settings out of a file."""
    defaults = settings_in(PreTrainedConfig().to_dict())
    return next((value for ending, value in defaults.items() if key.endswith(ending)), None)


@pytest.mark.parametrize("name", ["nano", "parse"])
def test_saving_again_loses_no_tensor_and_no_setting(name, tmp_path):
    for auto in (AutoModel, AutoProcessor):
        auto.from_pretrained(RELEASE / name).save_pretrained(tmp_path)
    again = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(again, load_file(RELEASE / name / "model.safetensors"), rtol=0, atol=0)
    for file in ("config.json", "generation_config.json", "processor_config.json"):
        before = settings_in(json.loads((RELEASE / name / file).read_text()))
        after = settings_in(json.loads((tmp_path / file).read_text()))
        for key, value in before.items():
            assert after.get(key, default_of(key)) == value, key


def test_the_adapter_gives_the_recorded_logits_by_every_route(tmp_path):
    model, processor = load(RELEASE / "nano")
    inputs = image_inputs(processor)
    assert_close(last_logits(PeftModel.from_pretrained(model, RELEASE / "adapter"), inputs), LOGITS["adapter"])
    model, _ = load(RELEASE / "nano")
    model.save_pretrained(tmp_path / "float32")
    processor.save_pretrained(tmp_path / "float32")
    model.load_adapter(str(RELEASE / "adapter"))
    assert_close(last_logits(model, inputs), LOGITS["adapter"])

    for source, name in ((tmp_path / "float32", "exact"), (RELEASE / "nano", "rounded")):
        assert main(["export", str(source), str(tmp_path / name), f"--adapter={RELEASE / 'adapter'}"]) == 0
    assert_close(last_logits(load(tmp_path / "exact")[0], inputs), LOGITS["adapter"], 1e-4)
    assert (LOGITS["adapter"] - LOGITS["image"]).abs().max() > 1

    # Merging into the saved bfloat16 weights rounds each sum once.
    exact = load_file(tmp_path / "exact" / "model.safetensors")
    rounded = load_file(tmp_path / "rounded" / "model.safetensors")
    assert rounded.keys() == exact.keys()
    for name, tensor in rounded.items():
        assert tensor.equal(exact[name].to(tensor.dtype)), name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Page 1 was cut off")
def test_this_package_works_with_a_model_that_runs_the_code_it_was_saved_with(tmp_path):
    modules = subprocess.run(["git", "archive", RELEASED_COMMIT, ":(glob)*.py"], cwd=ROOT, capture_output=True)
    if modules.returncode:
        pytest.skip("needs the repository's history, which holds the released code")
    (tmp_path / "modules.tar").write_bytes(modules.stdout)
    folders = [shutil.copytree(RELEASE / name, tmp_path / name) for name in ("nano", "parse")]
    for folder in folders:
        shutil.unpack_archive(tmp_path / "modules.tar", folder)

    got = json.loads(run_python("-m", "support.use_saved_code", *folders, cwd=tmp_path).stdout)
    assert got == use_saved_code.results(RELEASE / "nano", RELEASE / "parse") | {"package": "transformers_modules"}


def test_reference_writes_what_it_wrote(tmp_path):
    files = [str(RELEASE / "cases.jsonl"), str(tmp_path / "reference.jsonl")]
    assert main(["reference", *files, f"--model={RELEASE / 'nano'}", "--dtype=float32", "--max-new-tokens=4"]) == 0
    before = json.loads((RELEASE / "reference.jsonl").read_text())
    after = json.loads((tmp_path / "reference.jsonl").read_text())
    for step in before["top_logprobs"]:
        for entry in step:
            entry[1] = pytest.approx(entry[1], abs=1e-4)
    assert {key: after[key] for key in before} == before


@pytest.fixture
def local_server():
    """An OpenAI-compatible server on loopback that gives the recorded answer."""
    record = json.loads((RELEASE / "reference.jsonl").read_text())
    steps = []
    for step in record["top_logprobs"]:
        best = [{"token": f"token_id:{token}", "logprob": logprob} for token, logprob, _ in step]
        steps.append(best[0] | {"top_logprobs": best})
    answer = {
        "choices": [{"logprobs": {"content": steps}}],
        "usage": {"prompt_tokens": record["prompt_tokens"]},
        "prompt_token_ids": record["prompt_token_ids"],
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_compare_reads_the_reference_file(local_server, capsys):
    assert main(["compare", str(RELEASE / "reference.jsonl"), local_server, "--served-model-name=tiny"]) == 0
    assert "picture" in capsys.readouterr().out


@pytest.mark.parametrize("name", API)
def test_every_public_name_takes_the_arguments_that_it_took(name):
    thing = attrgetter(name)(importlib.import_module("nemotron_h_vl"))
    if not API[name]:
        return  # a constant, a property or an inherited method, for which being found is the test
    now = inspect.signature(thing).parameters
    positional = [each.name for each in now.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    kinds = {each.kind.name for each in now.values()}
    for position, (argument, kind, default) in enumerate(API[name]):
        if kind in VARIADIC:
            assert kind in kinds or (kind == "VAR_POSITIONAL" and positional[position:])
            continue
        if kind == "POSITIONAL_OR_KEYWORD":
            assert positional[position] == argument
        default_now = repr(now[argument].default)
        is_left_to_config = (default, default_now) == ("False", "None")  # where it is off unless it is set
        assert default in ("required", default_now) or is_left_to_config
    required = {each.name for each in now.values() if each.default is each.empty and each.kind.name not in VARIADIC}
    assert required <= {argument for argument, _, default in API[name] if default == "required"}
