"""`nemotron-h-vl ask`: the answer goes to stdout, and everything else to stderr."""

import os
import time
from argparse import Namespace
from typing import Any

import torch

from nemotron_h_vl.checkpoints.loading import NanoCheckpoint
from nemotron_h_vl.cli.answering import CUT_OFF, explain_out_of_memory, generation_options, is_thinking
from nemotron_h_vl.cli.attachments import attach
from nemotron_h_vl.cli.output import report


def run(args: Namespace, options: dict[str, Any]) -> None:
    if not args.files and (not args.question.strip() or os.path.isfile(args.question)):  # noqa: PTH113
        raise ValueError(f'{args.question!r} is not a question. Write: nemotron-h-vl ask "QUESTION" FILE...')
    parts = [attach(file, options) for file in args.files]
    checkpoint = NanoCheckpoint(args.model)
    checkpoint.check_memory()
    processor = checkpoint.load_processor()
    messages = [
        {"role": "system", "content": "/think" if args.think else "/no_think"},
        {"role": "user", "content": [*parts, {"type": "text", "text": args.question}]},
    ]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
    )
    prompt_length = inputs.input_ids.shape[1]

    model = checkpoint.load_model()
    report(f"Reading {prompt_length} tokens{_describe_media(inputs)} on {model.device}")
    settings = generation_options(processor, is_thinking(processor, messages), args.max_new_tokens)
    start = time.perf_counter()
    with explain_out_of_memory():
        output = model.generate(**inputs.to(model.device), video_pruning_rate=args.video_pruning_rate, **settings)
    report(f"{output.shape[1] - prompt_length} tokens in {time.perf_counter() - start:.1f} s")
    if output[0, -1].item() not in torch.tensor(model.generation_config.eos_token_id).flatten().tolist():
        report(CUT_OFF)


def _describe_media(inputs: Any) -> str:
    kinds = (("num_patches", "image", "tile"), ("video_num_frames", "video", "frame"))
    found = [
        f"{len(inputs[key])} {kind}(s), {inputs[key].sum()} {unit}(s)" for key, kind, unit in kinds if key in inputs
    ]
    return f" ({'; '.join(found)})" if found else ""
