"""`nemotron-h-vl ask`: the answer goes to stdout, and everything else to stderr."""

import os
import time
from argparse import Namespace
from contextlib import closing
from typing import Any

import torch
from transformers import BatchFeature

from nemotron_h_vl.cli.answering import CUT_OFF, generation_options, is_thinking
from nemotron_h_vl.cli.attachments import as_parts, attach, check_paths
from nemotron_h_vl.cli.models import LESS_INPUT, open_nano
from nemotron_h_vl.cli.output import report
from nemotron_h_vl.cli.waiting import PromptProgress, warn_of_wait
from nemotron_h_vl.prompts.messages import Message, text_part


def run(args: Namespace, options: dict[str, Any]) -> None:
    if not args.files and not _is_question(args.question):
        raise ValueError(f'{args.question!r} is not a question. Write: nemotron-h-vl ask "QUESTION" FILE...')
    check_paths(args.files)
    checkpoint = open_nano(args)
    processor = checkpoint.load_processor()
    attached = attach(args.files, processor, options)
    messages: list[Message] = [
        {"role": "system", "content": "/think" if args.think else "/no_think"},
        {"role": "user", "content": [*as_parts(attached), text_part(args.question)]},
    ]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
    )
    prompt_length = inputs.input_ids.shape[1]
    if checkpoint.device == "cpu":
        warn_of_wait(attached)

    model = checkpoint.load_model()
    report(f"Reading {prompt_length} tokens{_describe_media(inputs)} on {model.device}")
    thinking = is_thinking(processor, messages)
    settings = generation_options(processor, thinking, args.max_new_tokens)
    start = time.perf_counter()
    with checkpoint.explaining_memory(LESS_INPUT), closing(PromptProgress(model)):
        output = model.generate(**inputs.to(model.device), video_pruning_rate=args.video_pruning_rate, **settings)
    report(f"{output.shape[1] - prompt_length} tokens in {time.perf_counter() - start:.1f} s")
    stop_ids = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    if output[0, -1].item() not in stop_ids:
        report(CUT_OFF)


def _is_question(text: str) -> bool:
    """Someone who leaves out the question puts a file's name in its place."""
    return bool(text.strip()) and not os.path.isfile(text)  # noqa: PTH113 (pathlib raises on a long text)


def _describe_media(inputs: BatchFeature) -> str:
    found = []
    if "num_patches" in inputs:
        tile_counts = inputs["num_patches"]
        found.append(f"{len(tile_counts)} image(s), {tile_counts.sum()} tile(s)")
    if "video_num_frames" in inputs:
        frame_counts = inputs["video_num_frames"]
        found.append(f"{len(frame_counts)} video(s), {frame_counts.sum()} frame(s)")
    return f" ({'; '.join(found)})" if found else ""
