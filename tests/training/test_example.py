"""examples/finetune.py, as a user runs it."""

import importlib.util
import json
import shutil

import datasets
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from peft import PeftModel
from safetensors.torch import load_file
from support import ROOT, chat_inputs, chat_rows, picture, says
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor


@pytest.fixture
def example():
    spec = importlib.util.spec_from_file_location("finetune", ROOT / "examples" / "finetune.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def finetune(example, published, monkeypatch, capsys):
    def run(*arguments):
        settings = ["--model", published, "--accumulate", 1, "--batch-size", 2, "--save-steps", 2]
        monkeypatch.setattr("sys.argv", ["finetune.py", *map(str, [*settings, *arguments])])
        example.main()
        return capsys.readouterr()

    return run


def write_rows(path, rows):
    """As an editor on Windows would."""
    path.write_bytes("".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in rows).encode("utf-8-sig"))
    return path


def test_a_run_that_was_killed_while_saving_goes_on_to_the_same_adapters(finetune, tmp_path, published):
    rows = json.loads(json.dumps(chat_rows(tmp_path)).replace(f"{tmp_path}/", ""))  # with relative paths
    data, whole, killed = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "whole", tmp_path / "killed"
    finetune(data, whole, "--epochs", 3, "--packed")
    shutil.copytree(whole, killed, ignore=shutil.ignore_patterns("final", "after*"))
    (killed / "checkpoint-6" / "trainer_state.json").write_text('{"glob')
    with pytest.raises(ValueError, match=r"holds a run with .*epochs.*3\.0"):
        finetune(data, killed, "--epochs", 4, "--packed")
    with pytest.raises(ValueError, match="the data's digest"):
        finetune(write_rows(data, rows[::-1]), killed, "--epochs", 3, "--packed")
    assert (
        "checkpoint-4" in finetune(write_rows(data, rows), killed, "--epochs", 3, "--packed", "--max-length", 9999).err
    )
    torch.testing.assert_close(*(load_file(run / "final" / "adapter_model.safetensors") for run in (whole, killed)))
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(published), killed / "final")
    assert all(each.any() for name, each in adapted.named_parameters() if "lora_B" in name)


def test_the_share_of_exact_answers_is_that_of_generate(finetune, tmp_path, processor):
    def rows(answers):
        talks = [[says("user", {"type": "image"}, "Which?"), says("assistant", answer)] for answer in answers]
        return datasets.Dataset.from_dict({"messages": talks, "image": [picture(0, 64, 64)] * len(talks)})

    datasets.DatasetDict(train=rows("AA"), test=rows("AABA")).save_to_disk(tmp_path / "rows")
    printed = finetune(
        tmp_path / "rows", tmp_path / "run", "--full", "--epochs", 30, "--learning-rate", 3e-3, "--save-steps", 99
    ).out
    assert [line.split()[-1] for line in printed.splitlines() if "exact answers" in line] == ["0.0%", "75.0%"]
    inputs = chat_inputs(processor, [says("user", {"type": "image", "image": picture(0, 64, 64)}, "Which?")])
    tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "final").generate(**inputs, max_new_tokens=5)
    assert processor.decode(tokens[0, inputs.input_ids.shape[1] :]) == "A\n<SPECIAL_12>"


def test_for_vllm_is_saved_with_the_model_and_the_processor(finetune, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": [says("user", "A?"), says("assistant", "B.")]}] * 2)
    finetune(data, tmp_path / "run", "--full", "--for-vllm")
    for auto in (AutoConfig, AutoProcessor):
        assert auto.from_pretrained(tmp_path / "run" / "final").for_vllm


def test_only_the_paths_of_media_are_read_from_the_files_folder(example, tmp_path):
    def row(path):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"path": "a.txt"}}}]}
        question = says("user", {"type": "image_url", "image_url": {"url": path}}, "b.txt")
        return {"messages": [question, call, {"role": "tool", "content": [{"url": "c.txt"}]}], "videos": [path]}

    (read,) = example.read_rows(write_rows(tmp_path / "rows.jsonl", [row("d.png")]))["train"]
    assert read == {"id": f"{tmp_path}/rows.jsonl:1", **row(str(tmp_path / "d.png"))}


def test_a_bad_line_is_named(finetune, tmp_path):
    good = {"messages": [says("user", "A?"), says("assistant", "B.")]}
    data = write_rows(tmp_path / "rows.jsonl", [good, {"messages": [says("user", "A?")]}])
    with pytest.raises(ValueError, match=r"rows.jsonl:3 cannot be used: it has no answer"):
        finetune(data, tmp_path / "run")
    data.write_text(json.dumps(good) + "\n{oops\n")
    with pytest.raises(ValueError, match=r"rows.jsonl:2 is not a JSON object"):
        finetune(data, tmp_path / "run")


def test_accelerate_reads_the_configs_and_the_model_has_the_layers_that_they_name(model):
    ddp, fsdp = (load_config_from_file(f"{ROOT}/examples/accelerate/{name}") for name in ("ddp.yaml", "fsdp2.yaml"))
    assert (ddp.distributed_type, fsdp.distributed_type, fsdp.fsdp_config["fsdp_version"]) == ("MULTI_GPU", "FSDP", 2)
    wrapped = set(fsdp.fsdp_config["fsdp_transformer_layer_cls_to_wrap"].split(","))
    assert wrapped <= {type(module).__name__ for module in model.modules()}
