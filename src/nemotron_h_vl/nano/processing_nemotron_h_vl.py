"""Text, images and videos -> the model's inputs."""

import os
from pathlib import Path
from typing import Any

from transformers import BatchFeature, PreTrainedTokenizerBase

from nemotron_h_vl.media.tiled import Kind, Tiled
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.nano.image_processing import AUTO_MAP, ImageSettings, NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.nano.model_inputs import ModelInputs, with_tiles_per_prompt
from nemotron_h_vl.nano.reading import TileReader
from nemotron_h_vl.nano.response_template import END_OF_TURN, RESPONSE_TEMPLATE
from nemotron_h_vl.nano.tokens import IMAGE_END, IMAGE_START, IMAGE_TOKEN, MEDIA_TOKENS, VIDEO_TOKEN, prepare_tokenizer
from nemotron_h_vl.nano.video_processing import video_text
from nemotron_h_vl.prompts.foreign_options import NANO_OPTIONS
from nemotron_h_vl.prompts.loading import load_with_settings
from nemotron_h_vl.prompts.options import MEDIA_OPTIONS
from nemotron_h_vl.prompts.tokenizing import token_id

PLACEHOLDERS: dict[Kind, str] = {"image": IMAGE_TOKEN, "video": VIDEO_TOKEN}


class NemotronNanoVLV2Processor(MultimodalProcessor):
    """Expands each `<image>` of a prompt to the tokens of its tiles, and each `<video>` to those of its frames.

    Images give `pixel_values` and `num_patches`, and videos `pixel_values_videos` and `video_num_frames`.
    """

    image_processor: NemotronNanoVLV2ImageProcessor
    image_token = IMAGE_TOKEN
    video_token = VIDEO_TOKEN
    reader_class = TileReader
    placeholders = PLACEHOLDERS
    media_tokens = MEDIA_TOKENS
    media_options = MEDIA_OPTIONS
    foreign_options = NANO_OPTIONS
    low_detail = ("max_num_tiles", 1)
    turn_token = "<SPECIAL_11>"
    end_of_turn = END_OF_TURN
    default_response_template = RESPONSE_TEMPLATE

    def __init__(
        self,
        image_processor: NemotronNanoVLV2ImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template or _packaged_template())
        prepare_tokenizer(tokenizer)
        self.image_token_id = token_id(tokenizer, IMAGE_TOKEN)
        self.video_token_id = token_id(tokenizer, VIDEO_TOKEN)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:  # type: ignore[override]
        """Takes the limits and `for_vllm`. A checkpoint that this class did not save gets this project's template."""
        return load_with_settings(
            super().from_pretrained,
            pretrained_model_name_or_path,
            kwargs,
            ImageSettings,
            AUTO_MAP,
            _packaged_template(),
        )

    def count_image_tokens(self, width: int, height: int, max_num_tiles: int | None = None) -> int:
        """The `<image>` tokens that an image of this size becomes. `<img>` and `</img>` are two more positions."""
        return self.image_processor.count_image_tokens(width, height, max_num_tiles)

    def largest_image_size(self, max_num_tiles: int | None = None) -> tuple[int, int]:
        """A (width, height) that gives the most tokens."""
        return self.image_processor.largest_image_size(max_num_tiles)

    def _text_for(self, item: Tiled) -> str:
        tokens_per_tile = self.image_processor.num_image_token
        if item.kind == "image":
            return IMAGE_START + IMAGE_TOKEN * (tokens_per_tile * len(item)) + IMAGE_END
        return video_text(item, IMAGE_START + VIDEO_TOKEN * tokens_per_tile + IMAGE_END, self.for_vllm)

    def _make_inputs(self, output: dict[str, Any], return_tensors: str | None) -> BatchFeature:
        return ModelInputs(output, return_tensors, lists_tile_counts=True)

    def _for_tool_use(self, output: BatchFeature, prompts: list[str]) -> BatchFeature:
        return with_tiles_per_prompt(output, prompts) if isinstance(output.get("num_patches"), list) else output


def _packaged_template() -> str | None:
    """None when this file runs as remote code: transformers copies no data files, and the checkpoint has its own."""
    path = Path(__file__).with_name("chat_template.jinja")
    return path.read_text(encoding="utf-8") if path.exists() else None
