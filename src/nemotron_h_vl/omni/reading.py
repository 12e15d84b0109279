"""Images, videos and sounds -> Omni's patches and features."""

import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from nemotron_h_vl.media.images import Picture
from nemotron_h_vl.media.limits import check_switch
from nemotron_h_vl.media.tiled import Kind, Tiled, is_tiled
from nemotron_h_vl.media.video_sampling import Metadata
from nemotron_h_vl.media.videos import Video
from nemotron_h_vl.multimodal.reading import MediaReader, Opened, Size
from nemotron_h_vl.omni.grids import MERGE_SIZE, Grid, count_pairs
from nemotron_h_vl.omni.image_processing_nemotron_omni import (
    NemotronH_Nano_Omni_Reasoning_V3ImageProcessor,
    check_patch_count,
    count_tiles,
)
from nemotron_h_vl.sound.features import cut_clips, log_mel, tokens_of_sound
from nemotron_h_vl.sound.files import SAMPLING_RATE, tracks_of
from nemotron_h_vl.sound.sources import Sound, check_rate

TRACK_OPTIONS = ("use_audio_in_video", "load_audio_from_video")  # the second is transformers' name for the first
OWN_OPTIONS = ("max_num_patches", "max_total_patches", "sampling_rate", *TRACK_OPTIONS)


class HeardVideo(Video):
    sound: Sound | None = None  # its own track, once `open_sound` has found one

    def open_sound(self) -> None:
        if self.file is not None and "audio" in tracks_of(self.file.file):
            self.sound = Sound(self.file.file, self.limits)
            return
        name = "A video that is given as frames" if self.file is None else f"The video {self.file.file.name}"
        warnings.warn(f"{name} has no sound track, so the model gets only its frames.", stacklevel=1)


class PatchReader(MediaReader):
    image_processor: NemotronH_Nano_Omni_Reasoning_V3ImageProcessor
    shorten = "use less text or sound, a lower max_num_patches or fewer frames"

    def __init__(
        self, image_processor: NemotronH_Nano_Omni_Reasoning_V3ImageProcessor, options: dict[str, Any]
    ) -> None:
        super().__init__(image_processor, options)
        taken = {name: options.pop(name, None) for name in OWN_OPTIONS}
        given = {name: value for name, value in taken.items() if value is not None}
        most = given.get("max_num_patches", image_processor.max_num_patches)
        self.max_num_patches = check_patch_count("max_num_patches", most)
        self.max_total_patches = None
        if "max_total_patches" in given:
            self.max_total_patches = check_patch_count("max_total_patches", given["max_total_patches"])
        self.sampling_rate = check_rate(given.get("sampling_rate", SAMPLING_RATE))
        switches = [check_switch(name, given.get(name, False)) for name in TRACK_OPTIONS]
        self.uses_tracks = any(switches)
        self.budgets: dict[Opened, int] = {}  # of the pictures that `fit_together` has scaled down

    def open_video(self, source: Any, metadata: Metadata | None) -> HeardVideo:
        video = HeardVideo(source, metadata, self.sampling, self.limits)
        if self.uses_tracks:
            video.open_sound()
        return video

    def open_sound(self, source: Any) -> Sound:
        return Sound(source, self.limits, self.sampling_rate)

    def fit_together(self, items: Sequence[Opened]) -> None:
        """Scale one prompt's images down alike, until they have at most `max_total_patches`."""
        limit = self.max_total_patches
        if limit is None:
            return
        images = [item for item in items if item.kind == "image"]
        while True:
            patches = [max(grid.patches for grid in self._grids(image)) for image in images]
            if sum(patches) <= limit:
                return
            before = dict(self.budgets)
            for image, count in zip(images, patches, strict=True):
                budget = min(count, self.budgets.get(image, count))
                self.budgets[image] = max(MERGE_SIZE**2, budget * limit // sum(patches))
            if self.budgets == before:
                raise ValueError(
                    f"The images have {sum(patches):,} patches, and max_total_patches is {limit:,}. They cannot be "
                    "made smaller, or were decoded in an earlier step. Raise it, or lower max_num_patches."
                )

    def count_image_tokens(self, width: int, height: int) -> int:
        return self.image_processor.grid_of_image(width, height, self.max_num_patches).tokens

    def measure(self, item: Opened) -> Size:
        seconds = _seconds_of_sound(item)
        sound_tokens = tokens_of_sound(int(seconds * SAMPLING_RATE))
        if item.kind == "audio":
            return Size(0, sound_tokens, seconds)
        if item.kind == "image":
            grid = min(self._grids(item), key=lambda grid: grid.patches)
            return Size(count_tiles(grid.patches), grid.tokens)
        frames = len(cast(Video, item))
        target = self.image_processor.video_target_num_patches
        # Until a frame is decoded, its shape is unknown. Rounding to even sides never leaves less than a quarter.
        patches = self.image_processor.grid_of(item).patches if is_tiled(item) else target // 4
        tokens = count_pairs(frames) * (patches // MERGE_SIZE**2)
        return Size(count_tiles(frames * target), tokens + sound_tokens, seconds)

    def decode(self, item: Opened) -> Tiled:
        if item.kind == "image":
            return self.image_processor.resize_picture(cast(Picture, item), self._budget(item))
        if item.kind == "audio":
            no_frames = self.image_processor.empty_frames(0, Grid(0, 0))
            return Tiled(kind="audio", tiles=no_frames, samples=self._read_sound(cast(Sound, item)))
        video = cast(HeardVideo, item)
        frames = self._read_frames(video)
        samples = None if video.sound is None else self._read_sound(video.sound)
        return Tiled(kind="video", tiles=frames, times=video.times, samples=samples)

    def join(self, media: Sequence[Tiled]) -> dict[str, Tensor]:
        seen = [item for item in media if item.kind != "audio"]
        output = self.image_processor.cut_patches(seen) if seen else {}
        clips = [log_mel(clip) for item in media if item.samples is not None for clip in cut_clips(item.samples)]
        if clips:
            output["input_features"] = torch.cat(clips)
            output["audio_num_frames"] = torch.tensor([len(clip) for clip in clips], device="cpu")
        return output

    def settings_for(self, kind: Kind) -> tuple[object, ...]:
        if kind == "audio":
            return (self.sampling_rate,)
        processor = self.image_processor
        shared = (processor.patch_size, processor.norm_mean, processor.norm_std)
        if kind == "image":
            return (*shared, processor.min_num_patches, self.max_num_patches)
        shape = (processor.video_target_num_patches, processor.video_maintain_aspect_ratio)
        return (*shared, *shape, processor.for_vllm, vars(self.sampling), self.uses_tracks)

    def _budget(self, image: Opened) -> int:
        return self.budgets.get(image, self.max_num_patches)

    def _grids(self, image: Opened) -> list[Grid]:
        """Those that it may get: some formats tell only once they are decoded whether EXIF turns them."""
        if is_tiled(image):
            return [self.image_processor.grid_of(image)]
        size = cast(Picture, image).size
        return [self.image_processor.grid_of_image(*sides, self._budget(image)) for sides in (size, size[::-1])]

    def _read_frames(self, video: Video) -> Tensor:
        """All get the grid of the first. A damaged video may have fewer frames, and other times, afterwards."""
        frames = torch.empty(0)
        for number, rgb in video.read():
            if not len(frames):
                height, width, _ = rgb.shape
                frames = self.image_processor.empty_frames(
                    len(video), self.image_processor.grid_of_frame(width, height)
                )
            self.image_processor.resize_into(frames[number], rgb)
        return frames[: len(video)]

    def _read_sound(self, sound: Sound) -> Tensor:
        samples = sound.read()
        self.limits.enforce_seconds(len(samples) / SAMPLING_RATE, "The sound lasts")
        return samples


def _seconds_of_sound(item: Opened) -> float:
    if is_tiled(item):
        return 0.0 if item.samples is None else len(item.samples) / SAMPLING_RATE
    if item.kind == "image":
        return 0.0
    sound = cast(Sound, item) if item.kind == "audio" else cast(HeardVideo, item).sound
    return 0.0 if sound is None else sound.seconds
