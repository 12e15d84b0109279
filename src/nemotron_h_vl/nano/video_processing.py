"""Sampled videos -> Nano's tiles, and the text that stands for them in a prompt."""

from collections.abc import Hashable, Sequence
from typing import TypeAlias

from torch import Tensor

from nemotron_h_vl.media.videos import Video
from nemotron_h_vl.nano.image_processing import NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.prompts.control_tokens import BREAK

# The tiles of video files, which a caller keeps from one call to the next so that no file is decoded twice.
TileCache: TypeAlias = dict[Hashable, Tensor]


def video_text(video: Video, frame_tokens: str, for_vllm: bool) -> str:
    """A labelled line for each frame."""
    lines = []
    for index in range(len(video)):
        time = "" if video.times is None else f" sampled at {video.times[index]:.2f} seconds"
        lines.append(f"Frame {index + 1}{time}: {frame_tokens}")
    frames = "\n".join(lines)
    if for_vllm:  # which tokenizes each label apart from the text before it
        return BREAK + frames
    return f"This is a video:\n{frames}\n"


def tile_videos(
    videos: Sequence[Video], image_processor: NemotronNanoVLV2ImageProcessor, cache: TileCache | None
) -> Tensor:
    """One tile for each frame. Afterwards, `cache` holds the files among these videos and no others."""
    frame_counts = [len(video) for video in videos]
    all_tiles = image_processor.empty_tiles(sum(frame_counts))
    still_used: TileCache = {}
    for video, tiles in zip(videos, all_tiles.split(frame_counts), strict=True):
        if cache is not None and video.file is not None:
            settings = (image_processor.image_size, *image_processor.norm_mean, *image_processor.norm_std)
            key = (video.file.file.digest(), tuple(video.indices), settings)
            still_used[key] = tiles
            if key in cache:
                tiles.copy_(cache[key])
                continue
        for number, rgb in video.read():
            tiles[number] = image_processor.cut_tiles(rgb, max_tiles=1)[0]
    if cache is not None:
        cache.clear()
        cache.update(still_used)
    return all_tiles
