"""Text, images and videos -> the model's inputs."""

import os
from collections.abc import Sequence
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any, cast

from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.media.images import Images, Picture, open_images
from nemotron_h_vl.media.limits import LIMIT_NAMES, Limits
from nemotron_h_vl.media.tiled import Tiled
from nemotron_h_vl.media.video_sampling import Sampling
from nemotron_h_vl.media.videos import Video, Videos, each_video, sample_videos
from nemotron_h_vl.nano.image_processing import AUTO_MAP, ImageSettings, NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.nano.model_inputs import ModelInputs, with_tiles_per_prompt
from nemotron_h_vl.nano.response_template import END_OF_TURN, RESPONSE_TEMPLATE, without_endings
from nemotron_h_vl.nano.tokens import (
    IMAGE_END,
    IMAGE_START,
    IMAGE_TOKEN,
    MEDIA_TOKENS,
    VIDEO_TOKEN,
    prepare_tokenizer,
    token_id,
)
from nemotron_h_vl.nano.video_processing import tile_videos, video_text
from nemotron_h_vl.prompts.chat_templates import TemplateCall, Tool, choose_template
from nemotron_h_vl.prompts.control_tokens import BREAK, ControlTokens
from nemotron_h_vl.prompts.loading import load_with_settings
from nemotron_h_vl.prompts.messages import Chat, GivenChat, is_batch, prompt_text, read_chat
from nemotron_h_vl.prompts.options import MEDIA_OPTIONS, flatten_options, split_template_keywords
from nemotron_h_vl.prompts.placeholders import check_image_placeholders, check_video_placeholders, expand_placeholders
from nemotron_h_vl.prompts.tokenizing import check_characters, encode, is_far_too_long, tokenize, truncated_length

MAX_CHARACTERS_PER_TOKEN = 100  # more than any real text averages
SHORTEN = "use less text, a lower max_num_tiles or fewer frames"
SHARED_SETTINGS = (*LIMIT_NAMES, "for_vllm")


class NemotronNanoVLV2Processor(SavesCode, ProcessorMixin):
    """Expands each `<image>` of a prompt to the tokens of its tiles, and each `<video>` to those of its frames."""

    image_processor: NemotronNanoVLV2ImageProcessor
    image_token = IMAGE_TOKEN
    video_token = VIDEO_TOKEN

    def __init__(
        self,
        image_processor: NemotronNanoVLV2ImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template or _packaged_template())  # type: ignore[no-untyped-call]
        prepare_tokenizer(tokenizer)
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        tokenizer.response_template = tokenizer.response_template or deepcopy(RESPONSE_TEMPLATE)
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

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """The default response template is not saved: a pipeline whose tokenizer has one returns special tokens."""
        tokenizer = self.tokenizer
        response_template = tokenizer.response_template
        if response_template == RESPONSE_TEMPLATE:
            tokenizer.response_template = None
        try:
            return super().save_pretrained(save_directory, *args, **kwargs)
        finally:
            tokenizer.response_template = response_template

    def post_process_image_text_to_text(
        self, generated_outputs: Any, skip_special_tokens: bool = True, **kwargs: Any
    ) -> list[str]:
        """For pipelines, which skip no special token if there is a response template. The closing ones still go."""
        texts: list[str] = self.tokenizer.decode(generated_outputs, skip_special_tokens=skip_special_tokens, **kwargs)
        closers = [token for token in (END_OF_TURN, self.tokenizer.eos_token, self.tokenizer.pad_token) if token]
        return [without_endings(text, closers) for text in texts]

    # The limits and `for_vllm` are attributes of this object too, but the image processor holds and saves them.
    def __getattr__(self, name: str) -> Any:
        if name in SHARED_SETTINGS:
            return getattr(self.image_processor, name)
        return self.__getattribute__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in SHARED_SETTINGS:
            setattr(self.image_processor, name, value)
        else:
            super().__setattr__(name, value)

    def count_image_tokens(self, width: int, height: int, max_num_tiles: int | None = None) -> int:
        """The `<image>` tokens that an image of this size becomes. `<img>` and `</img>` are two more positions."""
        return self.image_processor.count_image_tokens(width, height, max_num_tiles)

    def largest_image_size(self, max_num_tiles: int | None = None) -> tuple[int, int]:
        """A (width, height) that gives the most tokens."""
        return self.image_processor.largest_image_size(max_num_tiles)

    def __call__(
        self,
        images: Images = None,
        text: str | Sequence[Any] | None = None,
        videos: Videos = None,
        audio: object = None,
        **kwargs: Any,
    ) -> BatchFeature:
        """Returns `input_ids` and `attention_mask`; with images, `pixel_values` and `num_patches`; and with videos,
        `pixel_values_videos` and `video_num_frames`.

        `images` and `videos` each have a list for each prompt, or are one flat list in the order of the placeholders.
        The options are the limits, `fps`, `num_frames`, `video_metadata` and the tokenizer's.
        """
        options = flatten_options({"audio": audio, **kwargs})
        prompts = [text] if isinstance(text, str) else list(text or ())
        self._check_text(prompts, options)
        return self._process(prompts, images, videos, options)

    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: GivenChat | Sequence[GivenChat],
        chat_template: str | None = None,
        tools: Sequence[Tool] | None = None,
        documents: Sequence[dict[str, str]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        return_assistant_tokens_mask: bool = False,
        tokenize: bool = False,
        return_dict: bool = False,
        processor_kwargs: dict[str, Any] | None = None,
        sanitize_control_tokens: bool | None = None,
        _skip_pixels: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As in transformers, but with `tokenize=True` a control token in a message is escaped: it stays plain text.

        `sanitize_control_tokens=False` leaves it a control token. The options of `__call__` may be given directly or in
        `processor_kwargs`. Any other keyword is a variable of the template.
        """
        options, variables = split_template_keywords(kwargs, processor_kwargs)
        call = TemplateCall(
            template=choose_template(self.chat_template, chat_template),
            tools=tools,
            documents=documents,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            assistant_masks=return_assistant_tokens_mask,
            variables=variables,
        )
        if sanitize_control_tokens and not tokenize:
            raise ValueError("sanitize_control_tokens needs tokenize=True: a string cannot hold an escaped token.")
        if return_assistant_tokens_mask and not (tokenize and return_dict and "endgeneration" in call.template):
            raise ValueError(
                "return_assistant_tokens_mask needs tokenize=True, return_dict=True and a template with "
                "{% generation %} blocks."
            )
        batched = is_batch(conversation)
        conversations = cast(Sequence[GivenChat], conversation if batched else [conversation])
        chats = [read_chat(messages, MEDIA_OPTIONS) for messages in conversations]

        if not tokenize:
            self._take_media_options(options)  # unused, but a wrong value is refused all the same
            prompts = call.render(chats, self.tokenizer, escaped=None)
            return prompts if batched else prompts[0]

        self._check_text([prompt_text(chat) for chat in chats], options)  # the template is slow on a flood of flags
        escaped = None if sanitize_control_tokens is False else ControlTokens(self.tokenizer, MEDIA_TOKENS)
        prompts = call.render(chats, self.tokenizer, escaped)
        self._check_text(prompts, options)
        prompts = call.finish(prompts, escaped)
        images = [chat.images for chat in chats]
        videos = [_videos_of(chat) for chat in chats]
        output = self._process(prompts, images, videos, options, return_assistant_tokens_mask, _skip_pixels)
        if tools and isinstance(output.get("num_patches"), list):
            output = with_tiles_per_prompt(output, prompts)
        return output if return_dict else output["input_ids"]

    def _check_text(self, prompts: list[str], options: dict[str, Any]) -> None:
        """Before any work whose memory grows with the text."""
        check_characters(prompts)
        limits, _ = self._take_media_options(dict(options))
        limit = limits.max_prompt_tokens
        max_length = truncated_length(self.tokenizer, options)
        if max_length is not None and max_length <= limit:
            return
        for row, prompt in enumerate(prompts):
            tokens = len(prompt) // MAX_CHARACTERS_PER_TOKEN
            if tokens <= limit and is_far_too_long(self.tokenizer, prompt, limit):
                tokens = limit + 1
            limits.enforce("max_prompt_tokens", tokens, f"Prompt {row} has at least {tokens:,} tokens", SHORTEN)

    def _process(
        self,
        prompts: list[str],
        images: Images,
        videos: Videos,
        options: dict[str, Any],
        assistant_masks: bool = False,
        skip_pixels: bool = False,
    ) -> BatchFeature:
        """Everything is counted and checked against the limits before anything is decoded.

        `skip_pixels` is for a caller whose media are all `Tiled`, and who needs no second copy of the tiles.
        """
        limits, sampling = self._take_media_options(options)
        metadata = options.pop("video_metadata", None)
        return_tensors = options.pop("return_tensors", None)
        if prompts:
            check_image_placeholders(prompts, IMAGE_TOKEN, images)
            check_video_placeholders(prompts, VIDEO_TOKEN, videos)
        pictures = open_images(images, limits)
        clips = sample_videos(videos, metadata, sampling, limits)
        if not (prompts or pictures or clips):
            raise ValueError("There is no text, image or video to process.")
        self._check_size(prompts, pictures, clips, limits, is_truncated=bool(options.get("truncation")))

        output: dict[str, Any] = {}
        if skip_pixels:
            output["num_patches"] = [len(cast(Tiled, picture)) for picture in pictures]
        elif pictures:
            output = self.image_processor.tile_pictures(pictures, limits)
        if clips and not skip_pixels:  # ahead of their text, since damaged frames are found only now
            output["pixel_values_videos"] = tile_videos(clips, self.image_processor)
            output["video_num_frames"] = [len(clip) for clip in clips]
        if prompts:
            prompts = self._expand(prompts, output.get("num_patches", []), clips)
            options.setdefault("padding", return_tensors is not None)
            output = self._tokenize(prompts, options, assistant_masks, limits) | output
        return ModelInputs(output, return_tensors, lists_tile_counts=True)

    def _escape_placeholders(self, text: str) -> str:
        """Its `<image>` and `<video>` stay plain text, even in a call with `sanitize_control_tokens=False`."""
        for token in (IMAGE_TOKEN, VIDEO_TOKEN):
            text = text.replace(token, token[:-1] + BREAK + token[-1])
        return text

    def _take_media_options(self, options: dict[str, Any]) -> tuple[Limits, Sampling]:
        """Removes from `options` what it uses."""
        given_limits = {name: options.pop(name, None) for name in LIMIT_NAMES}
        limits = self.image_processor.limits(**given_limits)
        sampling = self.image_processor.sampling(limits, options.pop("fps", None), options.pop("num_frames", None))
        return limits, sampling

    def _check_size(
        self,
        prompts: list[str],
        pictures: list[Picture | Tiled],
        clips: list[Video | Tiled],
        limits: Limits,
        is_truncated: bool,
    ) -> None:
        """By lower bounds, which need no decoding or tokenizing."""
        tile_counts = [self.image_processor.fewest_tiles(picture, limits) for picture in pictures]
        frame_counts = [len(clip) for clip in clips]
        total = sum(tile_counts) + sum(frame_counts)
        limits.enforce("max_total_tiles", total, f"The call has {total:,} tiles and frames", "split the batch")

        remaining_images = iter(tile_counts)
        remaining_videos = iter(frame_counts)
        for row, prompt in enumerate(prompts):
            tiles = sum(islice(remaining_images, prompt.count(IMAGE_TOKEN)))
            frames = sum(islice(remaining_videos, prompt.count(VIDEO_TOKEN)))
            tokens = (tiles + frames) * self.image_processor.num_image_token
            if not is_truncated:
                tokens += len(prompt) // MAX_CHARACTERS_PER_TOKEN
            limits.enforce("max_prompt_tokens", tokens, f"Prompt {row} has at least {tokens:,} tokens", SHORTEN)

    def _expand(self, prompts: list[str], tile_counts: Sequence[int], clips: Sequence[Video | Tiled]) -> list[str]:
        tokens_per_tile = self.image_processor.num_image_token
        tile_tokens = IMAGE_TOKEN * tokens_per_tile
        frame_tokens = IMAGE_START + VIDEO_TOKEN * tokens_per_tile + IMAGE_END
        replacements = {
            IMAGE_TOKEN: [IMAGE_START + tile_tokens * count + IMAGE_END for count in tile_counts],
            VIDEO_TOKEN: [video_text(clip, frame_tokens, self.for_vllm) for clip in clips],
        }
        return expand_placeholders(prompts, replacements)

    def _tokenize(
        self, prompts: list[str], options: dict[str, Any], assistant_masks: bool, limits: Limits
    ) -> dict[str, Any]:
        tokenizer = self.tokenizer
        if self.for_vllm:
            options.setdefault("add_special_tokens", False)
        adds_bos = encode(tokenizer, "")["input_ids"][:1] == [tokenizer.bos_token_id]
        if adds_bos and "add_special_tokens" not in options:
            prompts = [prompt.removeprefix(tokenizer.bos_token) for prompt in prompts]  # or there would be two
        encoded = tokenize(tokenizer, prompts, assistant_masks, **options)

        for row, prompt in enumerate(prompts):
            ids = encoded["input_ids"][row]
            _check_none_truncated(row, "image", ids.count(self.image_token_id), prompt.count(IMAGE_TOKEN))
            _check_none_truncated(row, "video", ids.count(self.video_token_id), prompt.count(VIDEO_TOKEN))
            tokens = sum(encoded["attention_mask"][row]) if "attention_mask" in encoded else len(ids)
            limits.enforce("max_prompt_tokens", tokens, f"Prompt {row} has {tokens:,} tokens", SHORTEN)
        return encoded


def _packaged_template() -> str | None:
    """None when this file runs as remote code: transformers copies no data files, and the checkpoint has its own."""
    path = Path(__file__).with_name("chat_template.jinja")
    return path.read_text(encoding="utf-8") if path.exists() else None


def _videos_of(chat: Chat) -> list[Videos]:
    """Each part is read by itself, so that parts that each hold an image are not taken for the frames of a video."""
    videos: list[Videos] = []
    for source in chat.videos:
        videos += each_video(source)
    return videos


def _check_none_truncated(row: int, kind: str, kept: int, needed: int) -> None:
    if kept != needed:
        raise ValueError(
            f"Truncation leaves {kept} of the {needed} {kind} tokens of prompt {row}. Raise max_length, or {SHORTEN}."
        )
