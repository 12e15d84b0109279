"""`nemotron-h-vl ask`: the answer goes to stdout, and everything else to stderr."""

import time
from argparse import Namespace
from contextlib import closing

from transformers import BatchFeature

from nemotron_h_vl.chat.conversation import Conversation
from nemotron_h_vl.cli.answering import is_thinking, system_messages, with_system_and_flag
from nemotron_h_vl.cli.arguments import Options
from nemotron_h_vl.cli.attachments import as_parts, attach, check_paths
from nemotron_h_vl.cli.models import LESS_INPUT, ChatModel
from nemotron_h_vl.cli.output import report
from nemotron_h_vl.cli.pages import PageChoice
from nemotron_h_vl.cli.printing import CUT_OFF, print_reply
from nemotron_h_vl.cli.waiting import PromptProgress, warn_of_wait
from nemotron_h_vl.prompts.messages import text_part


def run(args: Namespace, options: Options) -> None:
    check_paths(args.files)
    chosen = ChatModel(args)
    processor = chosen.processor
    pages = PageChoice(args)
    attached = attach(args.files, processor, options, pages)
    pages.check_used()

    content = [*as_parts(attached), text_part(args.question)]
    flagged = with_system_and_flag([{"role": "user", "content": content}], args)
    summary = _describe(  # which checks the prompt against the limits, before the weights are needed
        processor.apply_chat_template(
            flagged, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
        )
    )
    if chosen.checkpoint.device == "cpu":
        warn_of_wait(attached)

    model = chosen.load()
    report(f"Reading {summary} on {model.device}")
    start = time.perf_counter()
    with chosen.checkpoint.explaining_memory(LESS_INPUT), closing(PromptProgress(model)):
        conversation = Conversation(model, processor, system_messages(args.system), **options)
        reply = print_reply(conversation, content, is_thinking(processor, flagged), args)
    report(f"{reply.completion_tokens} tokens in {time.perf_counter() - start:.1f} s")
    if reply.finished:
        return
    if args.response_format is not None:  # a script would go on to read half of a JSON value
        raise ValueError(CUT_OFF)
    report(CUT_OFF)


def _describe(inputs: BatchFeature) -> str:
    found = []
    if "num_patches" in inputs:
        tile_counts = inputs["num_patches"]
        found.append(f"{len(tile_counts)} image(s), {tile_counts.sum()} tile(s)")
    if "video_num_frames" in inputs:
        frame_counts = inputs["video_num_frames"]
        found.append(f"{len(frame_counts)} video(s), {frame_counts.sum()} frame(s)")
    media = f" ({'; '.join(found)})" if found else ""
    return f"{inputs.input_ids.shape[1]} tokens{media}"
