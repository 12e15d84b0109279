"""`nemotron-h-vl tiles`: what an image or a video becomes, in figures and as a picture."""

import math
import os
from argparse import Namespace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import Image

from nemotron_h_vl.checkpoints.loading import NanoCheckpoint
from nemotron_h_vl.cli.arguments import OWN_FILES, Options, only_limits
from nemotron_h_vl.cli.attachments import check_paths, explaining_format, open_item
from nemotron_h_vl.cli.output import report
from nemotron_h_vl.cli.tile_drawing import contact_sheet, draw_grid, fit, shade
from nemotron_h_vl.layers.pruning import count_kept, measure_change, select_tokens
from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.images import Picture
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.videos import Video
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.image_processing import NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.nano.tiling import choose_grid


def run(args: Namespace, options: Options) -> None:
    if args.output:
        _check_output(args.output, args.file)
    check_paths([args.file])
    if args.model:
        checkpoint = NanoCheckpoint(args.model, args.revision)
        image_processor = checkpoint.load_processor().image_processor
    else:
        checkpoint = None
        image_processor = NemotronNanoVLV2ImageProcessor()
    limits = image_processor.limits(**only_limits(options | OWN_FILES))

    item = open_item(args.file, limits)
    source = cast(str | MediaFile, item.source)
    if item.kind == "audio":
        raise ValueError(f"{args.file} is a sound, which has no tiles.")
    if item.kind == "image":
        _show_image(Picture(source, limits).read(), image_processor, limits, args.output)
    else:
        with explaining_format(item):
            video = Video(source, None, image_processor.sampling(limits, args.fps, args.num_frames), limits)
        limits.enforce("max_total_tiles", len(video), f"The video has {len(video)} sampled frames")
        _show_video(video, image_processor, checkpoint, args)
    if args.output:
        report(f"Wrote {args.output}")


def _check_output(output: Path, source: str) -> None:
    image_format = Image.registered_extensions().get(output.suffix.lower())
    if image_format not in Image.SAVE:
        raise ValueError(f"--output {output} must end in an image format, such as .png or .jpg.")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"--output {output} is in a folder that does not exist.")
    is_path = os.path.exists(source)  # noqa: PTH110 (pathlib raises on a long data URL)
    if is_path and output.exists() and output.samefile(source):
        raise ValueError(f"--output {output} would overwrite the input.")


def _show_image(
    rgb: np.ndarray, image_processor: NemotronNanoVLV2ImageProcessor, limits: Limits, output: Path | None
) -> None:
    height, width, _ = rgb.shape
    grid = choose_grid(width, height, image_processor.image_size, limits.max_num_tiles)
    tiles = grid.count_tiles(image_processor.use_thumbnail)
    thumbnail = ", with the thumbnail" if tiles > grid.columns * grid.rows else ""
    print(f"image   {width} x {height}")
    print(f"grid    {grid.columns} x {grid.rows} (columns x rows)")
    print(f"tiles   {tiles}{thumbnail}")
    print(f"tokens  {tiles * image_processor.num_image_token}")
    if output:
        draw_grid(Image.fromarray(rgb), grid).save(output)


def _show_video(
    video: Video, image_processor: NemotronNanoVLV2ImageProcessor, checkpoint: NanoCheckpoint | None, args: Namespace
) -> None:
    config = checkpoint.config if checkpoint else NemotronH_Nano_VL_V2_Config()
    rate = config.video_pruning_rate if args.video_pruning_rate is None else args.video_pruning_rate
    tokens_per_frame = image_processor.num_image_token
    span = "" if video.times is None else f", from {video.times[0]:.2f} to {video.times[-1]:.2f} s"
    print(f"frames  {len(video)}{span}")
    print("grid    1 x 1 for each frame")
    print(f"tokens  {len(video) * tokens_per_frame}")
    print(f"kept    {count_kept(len(video), tokens_per_frame, rate)}, at a pruning rate of {rate:g}")
    if not args.output:
        return
    if checkpoint:
        sheet = _draw_pruning(video, image_processor, checkpoint, rate)
    else:
        sheet = _draw_frames(video)
        report("The picture shows the sampled frames. Add --model to see which of their tokens pruning keeps.")
    sheet.save(args.output)


def _draw_frames(video: Video) -> Image.Image:
    frames = {index: fit(Image.fromarray(rgb)) for index, rgb in video.read()}
    in_order = [frames[index] for index in range(len(video))]
    return contact_sheet(in_order, _frame_labels(video))


@torch.no_grad()
def _draw_pruning(
    video: Video, image_processor: NemotronNanoVLV2ImageProcessor, checkpoint: NanoCheckpoint, rate: float
) -> Image.Image:
    model = checkpoint.load_vision()
    frames = {}
    features = {}
    for index, rgb in video.read():  # not always in order
        frames[index] = fit(Image.fromarray(rgb))
        features[index] = model.extract_feature(image_processor.cut_tiles(rgb, max_tiles=1))
    video_features = torch.cat([features[index] for index in range(len(video))])
    is_kept = select_tokens(measure_change(video_features), rate).cpu()  # (frames, tokens)

    tokens_per_frame = image_processor.num_image_token
    squares = is_kept.unflatten(1, (math.isqrt(tokens_per_frame), -1))  # (frames, rows, columns)
    if checkpoint.config.ps_version == "v1":  # whose tokens run down the columns
        squares = squares.mT
    shaded = []
    captions = []
    for index, label in enumerate(_frame_labels(video)):
        shaded.append(shade(frames[index], squares[index]))
        captions.append(f"{label}: {int(is_kept[index].sum())} of {tokens_per_frame} kept")
    return contact_sheet(shaded, captions)


def _frame_labels(video: Video) -> list[str]:
    if video.times is None:
        return [f"Frame {index + 1}" for index in range(len(video))]
    return [f"{time:.2f} s" for time in video.times]
