"""Sampled videos -> Nano's tiles, and the text that stands for them in a prompt."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from nemotron_h_vl.media.tiled import Tiled, is_tiled
from nemotron_h_vl.media.videos import Video
from nemotron_h_vl.nano.image_processing import NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.prompts.control_tokens import BREAK


def video_text(video: Tiled, frame_tokens: str, for_vllm: bool) -> str:
    """A labelled line for each frame."""
    times = video.times
    lines = []
    for index in range(len(video)):
        time = "" if times is None else f" sampled at {times[index]:.2f} seconds"
        lines.append(f"Frame {index + 1}{time}: {frame_tokens}")
    frames = "\n".join(lines)
    if for_vllm:  # which tokenizes each label apart from the text before it
        return BREAK + frames
    return f"This is a video:\n{frames}\n"


def tile_videos(videos: Sequence[Video | Tiled], image_processor: NemotronNanoVLV2ImageProcessor) -> Tensor:
    """One tile for each frame. A damaged video may have fewer frames, and other times, afterwards."""
    all_tiles = image_processor.empty_tiles(sum(len(video) for video in videos))
    filled = 0
    for video in videos:
        tiles = all_tiles[filled : filled + len(video)]
        if is_tiled(video):
            tiles.copy_(video.tiles)
        else:
            for number, rgb in cast(Video, video).read():
                image_processor.cut_tiles(rgb, max_tiles=1, room=tiles[number : number + 1])
        filled += len(video)
    return all_tiles if filled == len(all_tiles) else all_tiles[:filled].clone()
