"""`nemotron-h-vl ask`: the answer goes to stdout, and everything else to stderr."""

import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing

from nemotron_h_vl.chat.conversation import Conversation
from nemotron_h_vl.chat.media_decoder import Decoded
from nemotron_h_vl.cli.answering import is_thinking, system_messages, with_system_and_flag
from nemotron_h_vl.cli.arguments import Options
from nemotron_h_vl.cli.attachments import as_parts, attach, check_paths
from nemotron_h_vl.cli.models import LESS_INPUT, ChatModel
from nemotron_h_vl.cli.output import report
from nemotron_h_vl.cli.pages import PageChoice
from nemotron_h_vl.cli.printing import CUT_OFF, print_reply
from nemotron_h_vl.cli.waiting import PromptProgress, warn_of_wait
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.prompts.messages import text_part
from nemotron_h_vl.sound.files import SAMPLING_RATE


def run(args: Namespace, options: Options) -> None:
    check_paths(args.files)
    chosen = ChatModel(args)
    processor = chosen.processor
    pages = PageChoice(args)
    attached = attach(args.files, processor, options, pages)
    pages.check_used()

    content = [*as_parts(attached), text_part(args.question)]
    flagged = with_system_and_flag([{"role": "user", "content": content}], args)
    # This checks the prompt against the limits, before the weights are needed.
    ids = processor.apply_chat_template(
        flagged, add_generation_prompt=True, tokenize=True, _skip_pixels=True, **options
    )
    if chosen.checkpoint.device == "cpu":
        warn_of_wait(attached)

    model = chosen.load()
    report(f"Reading {len(ids[0])} tokens{_describe(attached, processor)} on {model.device}")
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


def _describe(attached: Sequence[Decoded], processor: MultimodalProcessor) -> str:
    images = [decoded for decoded in attached if decoded.kind == "image"]
    videos = [decoded for decoded in attached if decoded.kind == "video"]
    sounds = [decoded.samples for decoded in attached if decoded.samples is not None]
    found = []
    if images:
        tiles = f", {sum(map(len, images))} tile(s)" if "max_num_tiles" in processor.media_options else ""
        found.append(f"{len(images)} image(s){tiles}")
    if videos:
        found.append(f"{len(videos)} video(s), {sum(map(len, videos))} frame(s)")
    if sounds:
        found.append(f"{len(sounds)} sound(s), {sum(map(len, sounds)) / SAMPLING_RATE:.1f} s")
    return f" ({'; '.join(found)})" if found else ""
