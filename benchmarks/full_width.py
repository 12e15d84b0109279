"""The model at the published widths with random weights, and a real photograph for it."""

import argparse
from typing import Any

import torch
from measure import clock, describe
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image
from transformers import AutoTokenizer
from transformers.generation.streamers import BaseStreamer

import nemotron_h_vl
from nemotron_h_vl.demo import CHECKPOINT

AS_INPUTS = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}


class Stopwatch(BaseStreamer):
    """Notes the seconds from its creation to every token."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.start = device, clock(device)
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(clock(self.device) - self.start)

    def end(self) -> None:
        del self.times[0]  # the prompt


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--layers", default="M-M*-", help="a layer pattern, or 'all' for the 12B model's 62")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: bfloat16 on a GPU, else float32")
    parser.add_argument("--mamba-backend", default="auto")
    return parser


def build(args: argparse.Namespace, **config_options: Any) -> tuple[Any, Any]:
    """The model and its processor. The demo's tokenizer stands in for the published one, at the published size."""
    nemotron_h_vl.register()
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    processor = nemotron_h_vl.NemotronNanoVLV2Processor(nemotron_h_vl.NemotronNanoVLV2ImageProcessor(), tokenizer)
    tokens = {"img_context_token_id": processor.image_token_id, "video_context_token_id": processor.video_token_id}
    config = nemotron_h_vl.NemotronH_Nano_VL_V2_Config(**tokens, **config_options)
    config.mamba_backend = args.mamba_backend
    if args.layers != "all":
        config.llm_config.hybrid_override_pattern = args.layers
    dtype = args.dtype or ("bfloat16" if args.device.type == "cuda" else "float32")
    torch.manual_seed(0)
    with args.device:
        model = nemotron_h_vl.NemotronH_Nano_VL_V2._from_config(config, dtype=dtype).eval()
    print(f"{config.llm_config.num_hidden_layers} layers, {dtype}, {args.mamba_backend}; {describe(args.device)}")
    return model, processor


def photograph() -> Image.Image:
    """Cropped to 4:3, which makes 13 tiles."""
    return ImageOps.fit(Image.fromarray(load_sample_image("china.jpg")), (568, 426))
