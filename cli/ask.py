"""`nemotron-h-vl ask`: the answer goes to stdout, and everything else to stderr."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoProcessor, TextStreamer

from ..image_io import open_image
from ..registration import register
from .loading import fetch, load_model

THINKING_PROMPT_END = "<think>\n"
# NVIDIA's settings: greedy without reasoning, and sampled with it.
ANSWERING: dict[str, Any] = {"do_sample": False, "max_new_tokens": 1024}
THINKING: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0, "max_new_tokens": 16384}


class AnswerStreamer(TextStreamer):
    """The model ends its turn with a newline, so the usual one at the end would leave a blank line."""

    at_line_start = False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.at_line_start = text.endswith("\n")
        print(text, end="\n" if stream_end and not self.at_line_start else "", flush=True)


def ask(
    question: str, files: Sequence[str], name: str, max_num_tiles: int | None, max_new_tokens: int | None, think: bool
) -> None:
    images = [open_image(file) for file in files]
    register()
    folder = fetch(name)
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    messages = [
        {"role": "system", "content": "/think" if think else "/no_think"},
        {"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": question}]},
    ]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(images, prompt, max_num_tiles=max_num_tiles, return_tensors="pt")
    prompt_length = inputs.input_ids.shape[1]

    model = load_model(folder)
    tiles = len(inputs.get("pixel_values", ()))
    _report(f"Reading {prompt_length} tokens ({len(images)} image(s), {tiles} tile(s)) on {model.device}")
    thinking = prompt.endswith(THINKING_PROMPT_END)
    settings = (THINKING if thinking else ANSWERING) | ({"max_new_tokens": max_new_tokens} if max_new_tokens else {})
    if thinking:
        print(THINKING_PROMPT_END, end="", flush=True)
    streamer = AnswerStreamer(processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    try:
        answer = model.generate(**inputs.to(model.device), **settings, streamer=streamer)[0, prompt_length:]
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"The GPU ran out of memory on {tiles} tiles. Lower --max-num-tiles.") from error
    _report(f"{len(answer)} tokens in {time.perf_counter() - start:.1f} s")
    ended = answer[-1].item() in torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    if not ended:
        _report("The answer was cut off. Raise --max-new-tokens to see the rest.")


def _report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
