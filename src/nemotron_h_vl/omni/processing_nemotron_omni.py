"""Text, images, videos and sound -> the model's inputs."""

import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, cast

from transformers import BatchFeature, PreTrainedTokenizerBase

from nemotron_h_vl.hf.private import find_file
from nemotron_h_vl.media.images import Images
from nemotron_h_vl.media.limits import positive_integer
from nemotron_h_vl.media.tiled import KINDS, Kind, Tiled
from nemotron_h_vl.media.videos import Videos
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.multimodal.reading import MediaReader, Opened
from nemotron_h_vl.omni.chatml import RESPONSE_TEMPLATE, TURN_END, TURN_START, ChatMLCall
from nemotron_h_vl.omni.grids import FRAMES_PER_PAIR
from nemotron_h_vl.omni.image_processing_nemotron_omni import (
    AUTO_MAP,
    NO_TILES,
    PATCH_COUNTS,
    ImageSettings,
    NemotronH_Nano_Omni_Reasoning_V3ImageProcessor,
)
from nemotron_h_vl.omni.reading import OWN_OPTIONS, TRACK_OPTIONS, PatchReader
from nemotron_h_vl.prompts.control_tokens import BREAK
from nemotron_h_vl.prompts.foreign_options import FOREIGN_OPTIONS, Fixed
from nemotron_h_vl.prompts.loading import load_with_settings, was_saved_with
from nemotron_h_vl.prompts.options import MEDIA_OPTIONS
from nemotron_h_vl.prompts.placeholders import check_all_prompts, check_each_prompt
from nemotron_h_vl.prompts.tokenizing import has_token, token_id
from nemotron_h_vl.sound.features import tokens_of_sound
from nemotron_h_vl.sound.sources import Sounds, each_sound, is_list_of_sounds

IMAGE_TOKEN = "<image>"
IMAGE_START = "<img>"
IMAGE_END = "</img>"
VIDEO_MARKER = "<video>"  # no token: a video's frames fill `<image>` tokens
SOUND_TOKEN = "<so_embedding>"
SOUND_START = "<so_start>"
SOUND_END = "<so_end>"
IMAGE_TOKENS = (IMAGE_TOKEN, IMAGE_START, IMAGE_END)
SOUND_TOKENS = (SOUND_TOKEN, SOUND_START, SOUND_END)
PLACEHOLDERS: dict[Kind, str] = {"image": IMAGE_TOKEN, "video": VIDEO_MARKER, "audio": SOUND_TOKEN}

IN_MESSAGES = Fixed(None, "a sound is a part of a message")
FOREIGN = {name: fixed for name, fixed in FOREIGN_OPTIONS.items() if name not in TRACK_OPTIONS}
FOREIGN |= {**NO_TILES, "audio": IN_MESSAGES, "audios": IN_MESSAGES}
FRAME_SETTINGS = ("video_target_num_patches", "video_maintain_aspect_ratio")
FILE_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


class NemotronH_Nano_Omni_Reasoning_V3Processor(MultimodalProcessor):
    """Expands each `<image>`, `<video>` and `<so_embedding>` of a prompt. It serves Super VL too.

    Images and videos give `pixel_values` and `image_grid_thw`, and sounds `input_features` and `audio_num_frames`.
    """

    image_processor: NemotronH_Nano_Omni_Reasoning_V3ImageProcessor
    image_token = IMAGE_TOKEN
    video_token = VIDEO_MARKER
    audio_token = SOUND_TOKEN
    reader_class = PatchReader
    placeholders = PLACEHOLDERS
    media_tokens = (*IMAGE_TOKENS, VIDEO_MARKER, *SOUND_TOKENS)
    media_options = frozenset({*MEDIA_OPTIONS, *OWN_OPTIONS} - NO_TILES.keys())
    foreign_options = FOREIGN
    shared_settings = (*MultimodalProcessor.shared_settings, *PATCH_COUNTS, *FRAME_SETTINGS)
    low_detail = ("max_num_patches", 1024)
    turn_token = TURN_START
    end_of_turn = TURN_END
    default_response_template = RESPONSE_TEMPLATE
    tool_call_format = "xml"
    finds_answers = True

    def __init__(
        self,
        image_processor: NemotronH_Nano_Omni_Reasoning_V3ImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None = None,
    ) -> None:
        if not hasattr(image_processor, "cut_patches"):
            raise ValueError(
                f"The image processor is {type(image_processor).__module__}'s, and not this project's. For Super VL, "
                "call nemotron_h_vl.register(super_vl=True) first."
            )
        super().__init__(image_processor, tokenizer, chat_template or tokenizer.chat_template)
        for token in IMAGE_TOKENS:
            if not has_token(tokenizer, token):
                raise ValueError(f"The tokenizer has no {token} token. Use the tokenizer files of the checkpoint.")
        self.image_token_id = token_id(tokenizer, IMAGE_TOKEN)
        self.takes_sound = all(has_token(tokenizer, token) for token in SOUND_TOKENS)
        self.audio_token_id = token_id(tokenizer, SOUND_TOKEN) if self.takes_sound else None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:  # type: ignore[override]
        """Takes the limits, the sizes in patches and `for_vllm`. The chat template is the checkpoint's own."""
        source = pretrained_model_name_or_path
        loaded = load_with_settings(super().from_pretrained, source, dict(kwargs), ImageSettings, AUTO_MAP, None)
        processor = loaded[0] if isinstance(loaded, tuple) else loaded
        path = find_file(source, "config.json", **{name: kwargs[name] for name in FILE_OPTIONS if name in kwargs})
        if path is not None:
            processor._follow_config(json.loads(Path(path).read_bytes()), kwargs.keys())
        return loaded

    def _follow_config(self, config: dict[str, Any], overridden: Collection[str]) -> None:
        """Only the model's config says whether it hears. Nano Omni's also has the size of a frame."""
        if config.get("sound_config") is None and config.get("audio_config") is None:
            self.takes_sound = False
        if was_saved_with(self, AUTO_MAP):
            return
        for name, value in (config.get("vision_config") or {}).items():
            if name in FRAME_SETTINGS and value is not None and name not in overridden:
                setattr(self, name, value)

    @property
    def media_kinds(self) -> Collection[Kind]:
        return KINDS if self.takes_sound else ("image", "video")

    @property
    def model_input_names(self) -> list[str]:
        return [*super().model_input_names, "input_features", "audio_num_frames"]

    def count_image_tokens(self, width: int, height: int, max_num_patches: int | None = None) -> int:
        """The `<image>` tokens that an image of this size becomes. `<img>` and `</img>` are two more positions."""
        width = positive_integer("width", width)
        height = positive_integer("height", height)
        return self.image_processor.grid_of_image(width, height, max_num_patches).tokens

    def __call__(
        self,
        images: Images = None,
        text: str | Sequence[Any] | None = None,
        videos: Videos = None,
        audio: Sounds = None,
        **kwargs: Any,
    ) -> BatchFeature:
        if audio is None:
            audio = kwargs.pop("audios", None)  # lmms-eval's name
        return super().__call__(images, text, videos, audio, **kwargs)

    def _reader(self, options: dict[str, Any]) -> PatchReader:
        reader = PatchReader(self.image_processor, options)
        self._check_kinds(["audio"] if reader.uses_tracks else [])
        return reader

    def _open_sounds(self, prompts: list[str], sounds: Sounds, reader: MediaReader) -> list[Opened]:
        """`sounds` has a list for each prompt, or is flat."""
        flat = list(each_sound(sounds))
        rows = cast(Sequence[Sounds], sounds if is_list_of_sounds(sounds) else ())
        if prompts and any(row is None or is_list_of_sounds(row) for row in rows):
            check_each_prompt(prompts, SOUND_TOKEN, "sound", [len(list(each_sound(row))) for row in rows])
        elif prompts:
            check_all_prompts(prompts, SOUND_TOKEN, "sound", len(flat))
        return [reader.open("audio", sound) for sound in flat]

    def _template_call(self, **arguments: Any) -> ChatMLCall:
        return ChatMLCall.of(**arguments)

    def _text_for(self, item: Tiled) -> str:
        """A video's own sound follows it directly."""
        sound = ""
        if item.samples is not None:
            sound = SOUND_START + SOUND_TOKEN * tokens_of_sound(len(item.samples)) + SOUND_END
        if item.kind == "audio":
            return sound
        picture = IMAGE_START + IMAGE_TOKEN * self.image_processor.grid_of(item).tokens + IMAGE_END
        if item.kind == "image":
            return picture
        lines = "\n".join(f"{label}: {picture}" for label in _pair_labels(len(item), item.times))
        # vLLM tokenizes the first label apart from the text before it.
        return (BREAK if self.for_vllm else "") + lines + sound


def _pair_labels(frames: int, times: Sequence[float] | None) -> list[str]:
    """A frame that is doubled is named once."""
    names = []
    for index in range(frames):
        word = "frame" if index % FRAMES_PER_PAIR else "Frame"
        time = "" if times is None else f" sampled at {times[index]:.2f} seconds"
        names.append(f"{word} {index + 1}{time}")
    return [" and ".join(names[first : first + FRAMES_PER_PAIR]) for first in range(0, frames, FRAMES_PER_PAIR)]
