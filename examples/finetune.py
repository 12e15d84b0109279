"""Fine-tune on rows of chat messages. After an interruption, the same command goes on from the last checkpoint.

python examples/finetune.py DATA OUTPUT [--model MODEL] [--full] [--epochs 1] [--learning-rate 1e-4] ...
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from peft import LoraConfig, PeftMixedModel, PeftModel, get_peft_model
from torch.utils.data import Dataset, random_split
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    EvalPrediction,
    PreTrainedModel,
    ProcessorMixin,
    Trainer,
    TrainingArguments,
    set_seed,
)

import nemotron_h_vl

PUBLISHED = "nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-BF16"
MEDIA_KEYS = (
    "image",
    "images",
    "image_url",
    "video",
    "videos",
    "video_url",
    "audio",
    "audios",
    "audio_url",
    "path",
    "url",
)
MAY_CHANGE = ("output", "save_steps", "max_length")  # when a run is resumed
MOST_HELD_OUT = 500
IGNORED_LABEL = -100

Row = dict[str, Any]


class Rows(Dataset[Row]):
    """Each row has an `id`, by which the collator names it in an error."""

    def __init__(self, rows: list[Row] | datasets.Dataset, name: str) -> None:
        self.rows = rows
        self.name = name

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return {"id": f"{self.name}[{index}]", **self.rows[index]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="a JSONL file, or a folder from datasets' save_to_disk")
    parser.add_argument("output", type=Path, help="gets the checkpoints, and the result in final/")
    parser.add_argument("--eval-data", type=Path, help="without it: the folder's test split, or a tenth of the rows")
    parser.add_argument("--model", default=PUBLISHED, help="a folder, a repo id, or 'demo'")
    parser.add_argument("--full", action="store_true", help="train every weight, in place of LoRA adapters")
    parser.add_argument("--epochs", type=float, default=1, help="passes over the data")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="at its peak")
    parser.add_argument("--batch-size", type=int, default=1, help="rows on each device at a time")
    parser.add_argument("--accumulate", type=int, default=8, help="batches for each step")
    parser.add_argument("--packed", action="store_true", help="join a batch's rows, without padding")
    parser.add_argument("--max-length", type=int, default=16384, help="a longer row is an error")
    parser.add_argument("--max-num-tiles", type=int, help="for each image; without it, the checkpoint's")
    parser.add_argument("--for-vllm", action="store_true", help="train on the inputs that vLLM will make")
    parser.add_argument("--save-steps", type=int, default=100, help="steps between checkpoints")
    return parser.parse_args()


def resolve_paths(folder: Path, value: Any) -> Any:
    """A row, a message or a media part, with each relative path to an image, video or sound read from `folder`."""
    if isinstance(value, list):
        return [resolve_paths(folder, each) for each in value]
    if isinstance(value, str) and not value.startswith(("http://", "https://", "data:", "file:")):
        return str(folder / Path(value).expanduser())
    if not isinstance(value, dict):
        return value
    keys = {*MEDIA_KEYS, "messages"}
    if value.get("role") in ("system", "user") and isinstance(value.get("content"), list):
        keys.add("content")  # a path in a tool's call or result is text
    resolved = dict(value)
    for key in keys & value.keys():
        resolved[key] = resolve_paths(folder, value[key])
    return resolved


def read_json_lines(path: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = resolve_paths(path.parent, json.loads(line))
            rows.append({"id": f"{path}:{number}", **row})
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}:{number} is not a JSON object in UTF-8: {error}") from error
    return rows


def read_rows(path: Path) -> dict[str, Rows]:
    """By the name of their split."""
    if not path.is_dir():
        return {"train": Rows(read_json_lines(path), str(path))}
    data = datasets.load_from_disk(path)
    splits = data if isinstance(data, dict) else {"train": data}
    return {name: Rows(rows, f"{path}, {name}") for name, rows in splits.items()}


def load_data(data: Path, eval_data: Path | None) -> tuple[Dataset[Row], Dataset[Row]]:
    """The rows to train on, and those that are held out."""
    splits = read_rows(data)
    count = len(splits.get("train", ()))
    if count < 2:
        raise ValueError(f"{data} has {count} training rows, and at least 2 are needed.")
    train = splits["train"]
    if eval_data is not None:
        eval_splits = read_rows(eval_data)
        return train, eval_splits.get("validation") or eval_splits.get("test") or eval_splits["train"]
    held_out = splits.get("validation") or splits.get("test")
    if held_out:
        return train, held_out
    held_out_count = min(max(count // 10, 1), MOST_HELD_OUT)
    generator = torch.Generator().manual_seed(0)
    most, rest = random_split(train, [count - held_out_count, held_out_count], generator)
    return most, rest


def exact_answers(prediction: EvalPrediction) -> dict[str, float]:
    """The share of answers in which every token is the likeliest, so that greedy decoding would give them exactly."""
    is_exact = []
    for guesses, labels in zip(prediction.predictions, prediction.label_ids, strict=True):
        labelled = np.flatnonzero(labels != IGNORED_LABEL)
        answer_starts = np.flatnonzero(np.diff(labelled) > 1) + 1  # an answer is a run of labelled positions
        for positions in np.split(labelled, answer_starts):
            if len(positions):
                # The guess at one position is for the token at the next.
                is_exact.append(np.array_equal(guesses[positions - 1], labels[positions]))
    return {"exact": float(np.mean(is_exact))}


def last_checkpoint(output: Path) -> str | None:
    """The newest whole one. Trainer writes its state last, so a checkpoint that was cut short has none."""
    whole = {}
    for state in output.glob("checkpoint-*/trainer_state.json"):
        if state.read_text().endswith("}\n"):
            step = int(state.parent.name.split("-")[1])
            whole[step] = str(state.parent)
    return whole[max(whole)] if whole else None


def digest(data: Path) -> str:
    """Of a JSONL file, or of the fingerprints that `save_to_disk` wrote."""
    files = sorted(data.rglob("state.json")) if data.is_dir() else [data]
    content = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(content).hexdigest()[:16]


def check_same_run(args: argparse.Namespace, is_main_process: bool) -> None:
    """Resuming with other settings would silently keep the old ones, or mix both."""
    path = args.output / "settings.json"
    settings = {name: str(value) for name, value in vars(args).items() if name not in MAY_CHANGE}
    settings["the data's digest"] = digest(args.data)
    if last_checkpoint(args.output) is None:
        if is_main_process:
            args.output.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings, indent=2))
        return
    saved = json.loads(path.read_text())
    changed = {name: value for name, value in saved.items() if settings.get(name) != value}
    if changed:
        raise ValueError(f"{args.output} holds a run with {changed}. Use those settings, or another folder.")


def training_arguments(args: argparse.Namespace) -> TrainingArguments:
    on_gpu = torch.cuda.is_available()
    return TrainingArguments(
        str(args.output),
        num_train_epochs=args.epochs,
        learning_rate=args.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=0.05,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulate,
        gradient_checkpointing=on_gpu,
        bf16=on_gpu,
        dataloader_pin_memory=on_gpu,
        ddp_find_unused_parameters=False,
        remove_unused_columns=False,  # the collator reads the rows as they are
        save_steps=args.save_steps,
        save_total_limit=2,
        logging_steps=args.save_steps,
        disable_tqdm=False,
    )


def load_model(args: argparse.Namespace) -> tuple[PreTrainedModel | PeftModel | PeftMixedModel, ProcessorMixin]:
    nemotron_h_vl.register(super_vl=True)
    name = nemotron_h_vl.demo.CHECKPOINT if args.model == "demo" else args.model
    overrides = {"for_vllm": True} if args.for_vllm else {}  # otherwise as the checkpoint has it
    processor = AutoProcessor.from_pretrained(name, max_num_tiles=args.max_num_tiles, **overrides)
    # Weights that are trained need float32, or small steps are rounded away. PEFT keeps adapters in it.
    dtype = "bfloat16" if torch.cuda.is_available() and not args.full else "float32"
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, **overrides)
    if args.full:
        return model, processor
    adapters = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=nemotron_h_vl.LORA_TARGETS)
    if hasattr(model, "sound_encoder"):  # Omni's encoder and Super VL's draft head have layers of the same names
        adapters.exclude_modules = r"(sound_encoder|language_model\.mtp)\..*"
    return get_peft_model(model, adapters), processor


def print_results(output: Path) -> None:
    for when in ("before", "after"):
        metrics = json.loads((output / f"{when}_results.json").read_text())
        print(f"{when:<7}loss {metrics['eval_loss']:.3f}, exact answers {metrics['eval_exact']:.1%}")
    print(f"Saved to {output / 'final'}")


def main() -> None:
    args = parse_arguments()
    train, held_out = load_data(args.data, args.eval_data)
    settings = training_arguments(args)
    check_same_run(args, is_main_process=settings.process_index == 0)

    set_seed(settings.seed)
    model, processor = load_model(args)
    trainer = Trainer(
        model,
        settings,
        data_collator=nemotron_h_vl.ChatCollator(processor, max_length=args.max_length, packed=args.packed),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=processor,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        compute_metrics=exact_answers,
    )

    checkpoint = last_checkpoint(args.output)
    if checkpoint is None:
        trainer.save_metrics("before", trainer.evaluate(), combined=False)
    else:
        print(f"Resuming from {checkpoint}", file=sys.stderr)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_metrics("after", trainer.evaluate(), combined=False)
    if trainer.is_fsdp_enabled:  # checkpoints stay sharded, but the result is whole
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model(str(args.output / "final"))
    if trainer.is_world_process_zero():
        print_results(args.output)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, FileNotFoundError) as error:
        sys.exit(str(error))
