"""Prompts, pictures and pages."""

import io
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import BatchFeature

from nemotron_h_vl import NemotronNanoVLV2Processor

# Ids that are no control token and lie within every vocabulary used here.
FIRST_PLAIN_ID = 1000
LAST_PLAIN_ID = 8000
THIRTEEN_TILES = (568, 426)  # 4:3, so twelve and a thumbnail
QUESTION = "What is in the picture?"
DPI = 150
A4 = (1240, 1754)  # at that resolution
PARSE_PROMPT = [2, 0, 50004, 50008, 50001, 50009]


def random_ids(batch: int, length: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(FIRST_PLAIN_ID, LAST_PLAIN_ID, (batch, length), generator=generator).to(device)


def photograph() -> Image.Image:
    # Imported here, because the GPU check runs without scikit-learn.
    from sklearn.datasets import load_sample_image

    return ImageOps.fit(Image.fromarray(load_sample_image("china.jpg")), THIRTEEN_TILES)


def pdf_of(scans: list[Image.Image]) -> bytes:
    file = io.BytesIO()
    scans[0].save(file, "PDF", save_all=True, append_images=scans[1:], resolution=DPI)
    return file.getvalue()


def image_inputs(
    processor: NemotronNanoVLV2Processor, image: Image.Image, batch: int = 1, **options: Any
) -> BatchFeature:
    content = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    return _chat_inputs(processor, content, batch, **options)


def video_inputs(processor: NemotronNanoVLV2Processor, scene: Image.Image, frame_count: int) -> BatchFeature:
    """A pan across the scene, by a pixel a frame."""
    frames = [scene.crop((shift, 0, shift + 400, 400)) for shift in range(frame_count)]
    content = [{"type": "video", "video": frames}, {"type": "text", "text": "What is in the video?"}]
    return _chat_inputs(processor, content, batch=1, fps=2)


def _chat_inputs(
    processor: NemotronNanoVLV2Processor, content: list[dict[str, Any]], batch: int, **options: Any
) -> BatchFeature:
    conversation = [{"role": "user", "content": content}]
    return processor.apply_chat_template(
        [conversation] * batch,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **options,
    )
