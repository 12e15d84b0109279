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
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    EvalPrediction,
    Trainer,
    TrainingArguments,
    set_seed,
)

import nemotron_h_vl

PUBLISHED = "nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-BF16"
MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "video_url", "path", "url")
MAY_CHANGE = ("output", "save_steps", "max_length")  # when a run is resumed
MOST_HELD_OUT = 500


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


def beside(folder: Path, value: Any) -> Any:
    """A row, a message or a media part, with each relative path to an image or video read from `folder`."""
    if isinstance(value, list):
        return [beside(folder, each) for each in value]
    if isinstance(value, str) and not value.startswith(("http://", "https://", "data:", "file:")):
        return str(folder / Path(value).expanduser())
    if not isinstance(value, dict):
        return value
    keys = {*MEDIA_KEYS, "messages"}
    if value.get("role") in ("system", "user") and isinstance(value.get("content"), list):
        keys.add("content")  # a path in a tool's call or result is text
    return {key: beside(folder, each) if key in keys else each for key, each in value.items()}


def read_rows(path: Path) -> Any:
    """Each row gets an `id`, by which the collator names it in an error."""
    if path.is_dir():
        data = datasets.load_from_disk(path)
        splits = data if isinstance(data, dict) else {"train": data}
        return {name: Numbered(rows, f"{path}, {name}") for name, rows in splits.items()}
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            rows += [{"id": f"{path}:{number}", **beside(path.parent, json.loads(line))}] if line.strip() else []
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}:{number} is not a JSON object in UTF-8: {error}") from error
    return {"train": rows}


class Numbered(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(self, rows: datasets.Dataset, name: str) -> None:
        self.rows, self.name = rows, name

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"id": f"{self.name}[{index}]", **self.rows[index]}


def load_data(data: Path, eval_data: Path | None) -> tuple[Any, Any]:
    splits = read_rows(data)
    if len(train := splits.get("train", ())) < 2:
        raise ValueError(f"{data} has {len(train)} training rows, and at least 2 are needed.")
    if eval_data is not None:
        splits = read_rows(eval_data)
        return train, splits.get("validation") or splits.get("test") or splits["train"]
    if held_out := splits.get("validation") or splits.get("test"):
        return train, held_out
    count = min(max(len(train) // 10, 1), MOST_HELD_OUT)
    return tuple(torch.utils.data.random_split(train, [len(train) - count, count], torch.Generator().manual_seed(0)))


def exact_answers(prediction: EvalPrediction) -> dict[str, float]:
    """The share of answers in which every token is the likeliest, so that greedy decoding would give them exactly."""
    right = []
    for guesses, labels in zip(prediction.predictions, prediction.label_ids, strict=True):
        places = np.flatnonzero(labels != -100)
        answers = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        right += [(guesses[answer - 1] == labels[answer]).all() for answer in answers if len(answer)]
    return {"exact": float(np.mean(right))}


def last_checkpoint(output: Path) -> str | None:
    """The newest whole one. Trainer writes its state last, so a checkpoint that was cut short has none."""
    states = sorted(
        output.glob("checkpoint-*/trainer_state.json"), key=lambda path: int(path.parent.name.split("-")[1])
    )
    return next((str(path.parent) for path in reversed(states) if path.read_text().endswith("}\n")), None)


def digest(data: Path) -> str:
    """Of a JSONL file, or of the fingerprints that `save_to_disk` wrote."""
    files = sorted(data.rglob("state.json")) if data.is_dir() else [data]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def check_same_run(args: argparse.Namespace, is_main_process: bool) -> None:
    """Resuming with other settings would silently keep the old ones, or mix both."""
    path = args.output / "settings.json"
    settings = {name: str(value) for name, value in vars(args).items() if name not in MAY_CHANGE}
    settings["the data's digest"] = digest(args.data)
    if last_checkpoint(args.output) is None:
        if is_main_process:
            args.output.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings, indent=2))
    elif changed := dict(json.loads(path.read_text()).items() - settings.items()):
        raise ValueError(f"{args.output} holds a run with {changed}. Use those settings, or another folder.")


def main() -> None:
    args, on_gpu = parse_arguments(), torch.cuda.is_available()
    train, held_out = load_data(args.data, args.eval_data)
    settings = TrainingArguments(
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
    check_same_run(args, settings.process_index == 0)

    set_seed(settings.seed)
    nemotron_h_vl.register()
    name = nemotron_h_vl.demo.CHECKPOINT if args.model == "demo" else args.model
    switch = {"for_vllm": True} if args.for_vllm else {}  # otherwise as the checkpoint has it
    processor = AutoProcessor.from_pretrained(name, max_num_tiles=args.max_num_tiles, **switch)
    # Weights that are trained need float32, or small steps are rounded away. PEFT keeps adapters in it.
    model = AutoModelForImageTextToText.from_pretrained(
        name, dtype="bfloat16" if on_gpu and not args.full else "float32", **switch
    )
    if not args.full:
        adapters = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=nemotron_h_vl.LORA_TARGETS)
        model = get_peft_model(model, adapters)
    trainer = Trainer(
        model,
        settings,
        nemotron_h_vl.ChatCollator(processor, max_length=args.max_length, packed=args.packed),
        train,
        held_out,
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
        for when in ("before", "after"):
            metrics = json.loads((args.output / f"{when}_results.json").read_text())
            print(f"{when:<7}loss {metrics['eval_loss']:.3f}, exact answers {metrics['eval_exact']:.1%}")
        print(f"Saved to {args.output / 'final'}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, FileNotFoundError) as error:
        sys.exit(str(error))
