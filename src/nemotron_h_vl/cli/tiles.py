"""`nemotron-h-vl tiles`: what an image or a video becomes, in figures and as a picture."""

import math
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from nemotron_h_vl.checkpoints.loading import NanoCheckpoint
from nemotron_h_vl.cli.attachments import attach
from nemotron_h_vl.cli.output import report
from nemotron_h_vl.layers.pruning import count_kept, measure_change, select_tokens
from nemotron_h_vl.media.images import Picture
from nemotron_h_vl.media.limits import LIMIT_NAMES, Limits
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.image_processing import NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.nano.tiling import Grid, choose_grid
from nemotron_h_vl.nano.video_processing import Sampling, Video
from nemotron_h_vl.nano.vllm_video import VllmSampling

LONGEST_SIDE, FRAME_SIDE, GAP, CAPTION_HEIGHT = 1280, 240, 8, 22
LINE_COLOUR, SHADE_COLOUR, SHADE_OPACITY = (255, 0, 140), (20, 20, 30), 170


def run(args: Namespace, options: dict[str, Any]) -> None:
    if args.output:
        _check_output(args.output, args.file)
    part = attach(args.file, options)
    checkpoint = NanoCheckpoint(args.model) if args.model else None
    images = checkpoint.load_processor().image_processor if checkpoint else NemotronNanoVLV2ImageProcessor()
    limits = images.limits(**{name: value for name, value in options.items() if name in LIMIT_NAMES})
    if part["type"] == "image":
        drawing = _show_image(Picture(part["image"], limits).read(), images, limits, args)
    else:
        sampling = VllmSampling if images.for_vllm else Sampling
        video = Video(part["video"], None, sampling(limits, args.fps, args.num_frames), limits)
        limits.enforce("max_total_tiles", len(video), f"The video has {len(video)} sampled frames")
        drawing = _show_video(video, images, checkpoint, args)
    if drawing:
        drawing.save(args.output)
        report(f"Wrote {args.output}")


def _check_output(output: Path, source: str) -> None:
    if Image.registered_extensions().get(output.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"--output {output} must end in an image format, such as .png or .jpg.")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"--output {output} is in a folder that does not exist.")
    if output.exists() and os.path.exists(source) and output.samefile(source):  # noqa: PTH110
        raise ValueError(f"--output {output} would overwrite the input.")


def _show_image(
    rgb: np.ndarray, images: NemotronNanoVLV2ImageProcessor, limits: Limits, args: Namespace
) -> Image.Image | None:
    height, width, _ = rgb.shape
    grid = choose_grid(width, height, images.image_size, limits.max_num_tiles)
    tiles = grid.count_tiles(images.use_thumbnail)
    thumbnail = ", with the thumbnail" if tiles > grid.columns * grid.rows else ""
    print(f"image   {width} x {height}\ngrid    {grid.columns} x {grid.rows} (columns x rows)")
    print(f"tiles   {tiles}{thumbnail}\ntokens  {tiles * images.num_image_token}")
    return _draw_grid(Image.fromarray(rgb), grid) if args.output else None


def _draw_grid(image: Image.Image, grid: Grid) -> Image.Image:
    image = _fit(image, min(LONGEST_SIDE, max(*image.size, FRAME_SIDE * 2)))
    canvas, width, height = ImageDraw.Draw(image), image.width / grid.columns, image.height / grid.rows
    for number in range(grid.columns * grid.rows):
        left, top = number % grid.columns * width, number // grid.columns * height
        canvas.rectangle((left, top, left + width, top + height), outline=LINE_COLOUR, width=2)
        canvas.text((left + 6, top + 4), str(number + 1), "white", font_size=18, stroke_width=2, stroke_fill="black")
    return image


def _show_video(
    video: Video, images: NemotronNanoVLV2ImageProcessor, checkpoint: NanoCheckpoint | None, args: Namespace
) -> Image.Image | None:
    config = checkpoint.config if checkpoint else NemotronH_Nano_VL_V2_Config()
    rate = config.video_pruning_rate if args.video_pruning_rate is None else args.video_pruning_rate
    tokens = images.num_image_token
    span = "" if video.times is None else f", from {video.times[0]:.2f} to {video.times[-1]:.2f} s"
    print(f"frames  {len(video)}{span}\ngrid    1 x 1 for each frame\ntokens  {len(video) * tokens}")
    print(f"kept    {count_kept(len(video), tokens, rate)}, at a pruning rate of {rate:g}")
    if not args.output:
        return None

    model = checkpoint.load_vision() if checkpoint else None
    frames, embeddings = {}, {}
    for number, rgb in video.read():
        frames[number] = _fit(Image.fromarray(rgb), FRAME_SIDE)
        if model is not None:
            with torch.no_grad():
                embeddings[number] = model.extract_feature(images.cut_tiles(rgb, max_tiles=1))
    kept = torch.ones(len(video), tokens, dtype=torch.bool)
    if embeddings:
        change = measure_change(torch.cat([embeddings[number] for number in range(len(video))]))
        kept = select_tokens(change, rate).cpu()
    else:
        report("The picture shows the sampled frames. Add --model to see which of their tokens pruning keeps.")
    squares = kept.unflatten(1, (math.isqrt(tokens), -1))
    squares = squares.mT if checkpoint and checkpoint.config.ps_version == "v1" else squares
    captions = [f"Frame {number + 1}" for number in range(len(video))]
    if video.times is not None:
        captions = [f"{time:.2f} s" for time in video.times]
    if embeddings:
        captions = [
            f"{caption}: {int(own.sum())} of {tokens} kept" for caption, own in zip(captions, kept, strict=True)
        ]
    return _contact_sheet([_shade(frames[number], squares[number]) for number in range(len(video))], captions)


def _shade(frame: Image.Image, kept: torch.Tensor) -> Image.Image:
    """Darken the squares whose tokens are dropped."""
    opacity = Image.fromarray((~kept * SHADE_OPACITY).byte().numpy()).resize(frame.size, Image.Resampling.NEAREST)
    return Image.composite(Image.new("RGB", frame.size, SHADE_COLOUR), frame, opacity)


def _contact_sheet(frames: list[Image.Image], captions: list[str]) -> Image.Image:
    columns = min(len(frames), max(4, math.ceil(math.sqrt(len(frames)))))
    width, height = FRAME_SIDE + GAP, max(frame.height for frame in frames) + CAPTION_HEIGHT + GAP
    sheet = Image.new("RGB", (columns * width + GAP, math.ceil(len(frames) / columns) * height + GAP), "white")
    for number, (frame, caption) in enumerate(zip(frames, captions, strict=True)):
        left, top = GAP + number % columns * width, GAP + number // columns * height
        sheet.paste(frame, (left, top + CAPTION_HEIGHT))
        ImageDraw.Draw(sheet).text((left, top), caption, "black", font_size=15)
    return sheet


def _fit(image: Image.Image, longest_side: int) -> Image.Image:
    """A very thin image is widened, so that the lines do not hide it."""
    width, height = (max(32, round(side * longest_side / max(image.size))) for side in image.size)
    return image.resize((width, height))
