"""Record what commit 6457978 saves, computes and offers, for tests/test_release.py.

Check that commit out in a folder named nemotron_h_vl. Then, with that folder's parent and its tests/ on PYTHONPATH:
python scripts/record_release.py tests/data/release_0_1
"""

import inspect
import json
import pkgutil
import shutil
import sys
from pathlib import Path

import checkpoints
import parse_checkpoints
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from support import clip, picture, says
from transformers import AutoModel, AutoProcessor

import nemotron_h_vl
from nemotron_h_vl.cli.main import main

VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
# The names of that commit's docs/api.md, with their public members.
API = {
    "register": "",
    "NemotronH_Nano_VL_V2_Config": "mamba_backend for_vllm",
    "NemotronH_Nano_VL_V2": "forward generate extract_feature video_pruning_rate base_model",
    "NemotronHCache": "get_seq_length reset reorder_cache batch_select_indices batch_repeat_interleave",
    "NemotronNanoVLV2Processor": "__call__ apply_chat_template count_image_tokens largest_image_size",
    "NemotronNanoVLV2ImageProcessor": "__call__ num_image_token",
    "Conversation": "ask reply",
    "Reply": "",
    "ChatCollator": "__call__",
    "LORA_TARGETS": "",
    "NemotronParseConfig": "",
    "RadioMBartPrefixForCausalLM": "forward generate",
    "NemotronParseForConditionalGeneration": "",
    "NemotronParseProcessor": "__call__ apply_chat_template",
    "NemotronParseImageProcessor": "__call__",
    "documents.ModelParser": "parse iter_pages acceptance_rate",
    "documents.ServerParser": "parse iter_pages",
    "documents.Document": "to_markdown to_html to_json from_json",
    "documents.Page": "from_output",
    "documents.Table": "to_markdown to_html to_csv",
    "documents.Block": "",
    "documents.Cell": "",
    "documents.draw_boxes": "",
    "video_io.load_frames_from_directory": "",
    "video_io.frames_to_data_urls_with_metadata": "",
    "demo.CHECKPOINT": "",
    "demo.SCENE": "",
}


def resave(published: Path, folder: Path, **processor_options: object) -> None:
    """In bfloat16, to be small. The release's code is left out."""
    AutoModel.from_pretrained(published, dtype=torch.bfloat16).save_pretrained(folder)
    AutoProcessor.from_pretrained(published, **processor_options).save_pretrained(folder)
    for path in folder.glob("*.py"):
        path.unlink()
    shutil.rmtree(published)


def record_nano(output: Path) -> dict[str, torch.Tensor]:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "mamba_head_dim": 8}
    config = checkpoints.make_config(VISION, hybrid_override_pattern="M*-", **sizes)
    resave(checkpoints.write_published(output / "published", config), output / "nano", max_num_tiles=3)
    model = AutoModel.from_pretrained(output / "nano", dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(output / "nano")

    chat = [says("user", {"type": "image", "image": picture(0, 250, 190)}, "Describe.")]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    image = processor.apply_chat_template(chat, **options)
    video = processor(text="<video>?", videos=clip(0, 40, 30, 4), fps=1, return_tensors="pt")
    recorded = {"image": model(**image).logits, "video": model(**video).logits}

    torch.manual_seed(0)
    tuned = get_peft_model(model, LoraConfig(r=2, target_modules=nemotron_h_vl.LORA_TARGETS, init_lora_weights=False))
    tuned.peft_config["default"].base_model_name_or_path = "nano"
    tuned.save_pretrained(output / "adapter")
    (output / "adapter" / "README.md").unlink()
    return recorded | {"adapter": tuned(**image).logits}


def record_parse(output: Path) -> dict[str, torch.Tensor]:
    # The 2,304 coordinate tokens would be most of the files' size.
    parse_checkpoints.ADDED[:] = [token for token in parse_checkpoints.ADDED if token[:3] not in ("<x_", "<y_")]
    parse_checkpoints.IDS = {token: i for i, token in enumerate(parse_checkpoints.BASE + parse_checkpoints.ADDED)}
    config = parse_checkpoints.make_config(VISION, vocab_size=320, d_model=32, decoder_ffn_dim=32, decoder_layers=1)
    resave(parse_checkpoints.write_published(output / "published", config), output / "parse")
    model = AutoModel.from_pretrained(output / "parse", dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(output / "parse")
    return {"page": model(**processor(picture(0, 150, 70), processor.default_prompt, return_tensors="pt")).logits}


def record_reference(output: Path) -> None:
    picture(1, 24, 16).save(output / "picture.png")
    case = {"name": "picture", "messages": [says("user", {"type": "image", "path": "picture.png"}, "Describe.")]}
    (output / "cases.jsonl").write_text(json.dumps(case) + "\n")
    files = [str(output / name) for name in ("cases.jsonl", "reference.jsonl")]
    assert main(["reference", *files, f"--model={output / 'nano'}", "--dtype=float32", "--max-new-tokens=4"]) == 0


def arguments(thing: object) -> list[list[str]]:
    """The name, kind and default of each argument. A config's are transformers', and its keys are in config.json."""
    if not callable(thing) or hasattr(thing, "model_type"):
        return []
    found = []
    for parameter in inspect.signature(thing).parameters.values():
        default = "required" if parameter.default is parameter.empty else repr(parameter.default)
        if not parameter.name.startswith("_"):
            found.append([parameter.name, parameter.kind.name, default])
    return found


def record_api(output: Path) -> None:
    lines = []
    for owner, members in API.items():
        for name in (owner, *(f"{owner}.{member}" for member in members.split())):
            thing = pkgutil.resolve_name(f"nemotron_h_vl:{name}")
            is_ours = getattr(thing, "__module__", "").startswith("nemotron_h_vl")
            lines.append(f" {json.dumps(name)}: {json.dumps(arguments(thing) if is_ours else [])}")
    (output / "api.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    nemotron_h_vl.register()
    with torch.no_grad():
        logits = record_nano(destination) | record_parse(destination)
    last_positions = {name: each[0, -4:].clone() for name, each in logits.items()}
    save_file(last_positions, destination / "logits.safetensors")
    record_reference(destination)
    record_api(destination)
