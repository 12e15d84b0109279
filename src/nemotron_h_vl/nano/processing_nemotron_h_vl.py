"""Text, images and videos -> the model's inputs."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils.chat_template_utils import render_jinja_template

from nemotron_h_vl.hf.processors import template_variables
from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.media.images import Picture, each_image
from nemotron_h_vl.media.limits import LIMIT_NAMES, Limits
from nemotron_h_vl.nano.image_processing import AUTO_MAP, ImageSettings, NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.nano.video_processing import Sampling, Video, each_video, is_video, pair_with_metadata, tile_videos
from nemotron_h_vl.nano.vllm_video import VllmSampling
from nemotron_h_vl.prompts.control_tokens import ControlTokens, break_at_answers, delimit_answers, tokenize
from nemotron_h_vl.prompts.messages import is_batch, read_chat
from nemotron_h_vl.prompts.options import (
    MEDIA_OPTIONS,
    OPTION_GROUPS,
    TEXT_OPTIONS,
    flatten_options,
    load_with_settings,
    merge_options,
    refuse_unknown,
)

IMAGE_TOKEN, IMAGE_START, IMAGE_END, VIDEO_TOKEN = "<image>", "<img>", "</img>", "<video>"
MEDIA_TOKENS = (IMAGE_TOKEN, IMAGE_START, IMAGE_END, VIDEO_TOKEN)
MAX_CHARACTERS_PER_TOKEN = 100  # more than any real text averages
SHORTEN = "use less text, a lower max_num_tiles or fewer frames"
SHARED_SETTINGS = (*LIMIT_NAMES, "for_vllm")


class NemotronNanoVLV2Processor(SavesCode, ProcessorMixin):
    """Expands each `<image>` of a prompt to the tokens of its tiles, and each `<video>` to those of its frames."""

    image_processor: NemotronNanoVLV2ImageProcessor
    image_token, video_token = IMAGE_TOKEN, VIDEO_TOKEN

    def __init__(
        self,
        image_processor: NemotronNanoVLV2ImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template or _packaged_template())  # type: ignore[no-untyped-call]
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        if tokenizer.pad_token is None:  # as in the published tokenizer
            tokenizer.pad_token = tokenizer.unk_token or tokenizer.eos_token
        self.image_token_id, self.video_token_id = map(self._token_id, (IMAGE_TOKEN, VIDEO_TOKEN))

    def _token_id(self, token: str) -> int:
        if len(ids := self.tokenizer.encode(token, add_special_tokens=False)) != 1:
            raise ValueError(f"The tokenizer has no {token} token. Use the tokenizer files of the checkpoint.")
        return int(ids[0])

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Takes the limits and `for_vllm`. A checkpoint that this class did not save gets this project's template."""
        return load_with_settings(
            super().from_pretrained,
            pretrained_model_name_or_path,
            kwargs,
            ImageSettings,
            AUTO_MAP,
            _packaged_template(),
        )

    # The limits and `for_vllm` are attributes of this object too, but the image processor holds and saves them.
    def __getattr__(self, name: str) -> Any:
        return getattr(self.image_processor, name) if name in SHARED_SETTINGS else self.__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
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
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> BatchFeature:
        """Returns `input_ids` and `attention_mask`; with images, `pixel_values` and `num_patches`; and with videos,
        `pixel_values_videos` and `video_num_frames`.

        `images` and `videos` each have a list for each prompt, or are one flat list in the order of the placeholders.
        The options are the limits, `fps`, `num_frames`, `video_metadata` and the tokenizer's.
        """
        if audio is not None:
            raise ValueError("The model takes text, images and video, but no audio.")
        prompts = [text] if isinstance(text, str) else list(text or ())
        return self._process(prompts, images, videos, flatten_options(kwargs))

    def _process(
        self,
        prompts: list[str],
        images: Any,
        videos: Any,
        options: dict[str, Any],
        assistant_masks: bool = False,
        decoded: dict[Any, Tensor] | None = None,
    ) -> BatchFeature:
        """Everything is counted and checked against the limits before anything is decoded."""
        limits, sampling = self._take_media_options(options)
        metadata, return_tensors = options.pop("video_metadata", None), options.pop("return_tensors", None)
        if prompts:
            _check_placeholders(prompts, IMAGE_TOKEN, images, each_image, lambda _: False)
            _check_placeholders(prompts, VIDEO_TOKEN, videos, each_video, is_video)
        pictures = [Picture(image, limits) for image in each_image(images)]
        clips = [Video(*pair, sampling, limits) for pair in pair_with_metadata(list(each_video(videos)), metadata)]
        if not (prompts or pictures or clips):
            raise ValueError("There is no text, image or video to process.")
        self._check_size(prompts, pictures, clips, limits, bool(options.get("truncation")))

        output = self.image_processor.tile_pictures(pictures, limits) if pictures else {}
        if prompts:
            prompts = self._expand(prompts, output.get("num_patches", []), clips)
            options.setdefault("padding", return_tensors is not None)
            output = self._tokenize(prompts, options, assistant_masks, limits) | output
        if clips:
            output["pixel_values_videos"] = tile_videos(clips, self.image_processor, decoded)
            output["video_num_frames"] = [len(clip) for clip in clips]
        return BatchFeature(output, tensor_type=return_tensors)

    def _take_media_options(self, options: dict[str, Any]) -> tuple[Limits, Sampling]:
        limits = self.image_processor.limits(**{name: options.pop(name, None) for name in LIMIT_NAMES})
        sampling = VllmSampling if self.for_vllm else Sampling
        return limits, sampling(limits, options.pop("fps", None), options.pop("num_frames", None))

    def _check_size(
        self, prompts: list[str], pictures: list[Picture], clips: list[Video], limits: Limits, is_truncated: bool
    ) -> None:
        tiles = [self.image_processor.fewest_tiles(picture, limits) for picture in pictures]
        frames = [len(clip) for clip in clips]
        total = sum(tiles) + sum(frames)
        limits.enforce("max_total_tiles", total, f"The call has {total:,} tiles and frames", "split the batch")
        tiles_left, frames_left = iter(tiles), iter(frames)
        for row, prompt in enumerate(prompts):
            own = sum(islice(tiles_left, prompt.count(IMAGE_TOKEN))) + sum(
                islice(frames_left, prompt.count(VIDEO_TOKEN))
            )
            tokens = own * self.image_processor.num_image_token
            tokens += 0 if is_truncated else len(prompt) // MAX_CHARACTERS_PER_TOKEN
            limits.enforce("max_prompt_tokens", tokens, f"Prompt {row} has at least {tokens:,} tokens", SHORTEN)

    def _expand(self, prompts: list[str], tiles: Sequence[int], clips: Sequence[Video]) -> list[str]:
        per_tile = self.image_processor.num_image_token
        texts = {
            IMAGE_TOKEN: (IMAGE_START + IMAGE_TOKEN * count * per_tile + IMAGE_END for count in tiles),
            VIDEO_TOKEN: (clip.text(IMAGE_START + VIDEO_TOKEN * per_tile + IMAGE_END) for clip in clips),
        }
        return [re.sub("|".join(texts), lambda token: next(texts[token[0]]), prompt) for prompt in prompts]

    def _tokenize(
        self, prompts: list[str], options: dict[str, Any], assistant_masks: bool, limits: Limits
    ) -> dict[str, Any]:
        tokenizer = self.tokenizer
        if self.for_vllm:
            options.setdefault("add_special_tokens", False)
        if "add_special_tokens" not in options and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
            prompts = [prompt.removeprefix(tokenizer.bos_token) for prompt in prompts]  # or there would be two
        encoded = tokenize(tokenizer, prompts, assistant_masks, **options)
        for row, (prompt, ids) in enumerate(zip(prompts, encoded["input_ids"], strict=True)):
            for kind, token, token_id in (
                ("image", IMAGE_TOKEN, self.image_token_id),
                ("video", VIDEO_TOKEN, self.video_token_id),
            ):
                if (kept := ids.count(token_id)) != (needed := prompt.count(token)):
                    raise ValueError(
                        f"Truncation leaves {kept} of the {needed} {kind} tokens of prompt {row}. Raise max_length, "
                        f"or {SHORTEN}."
                    )
            tokens = sum(encoded["attention_mask"][row]) if "attention_mask" in encoded else len(ids)
            limits.enforce("max_prompt_tokens", tokens, f"Prompt {row} has {tokens:,} tokens", SHORTEN)
        return encoded

    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: Any,
        chat_template: str | None = None,
        tools: Any = None,
        documents: Any = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        return_assistant_tokens_mask: bool = False,
        tokenize: bool = False,
        return_dict: bool = False,
        processor_kwargs: dict[str, Any] | None = None,
        sanitize_control_tokens: bool | None = None,
        _decoded: dict[Any, Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in transformers, but with `tokenize=True` a typed control token stays text.

        `sanitize_control_tokens=False` makes it a control token. The options of `__call__` may be given directly or in
        `processor_kwargs`. Any other keyword is a variable of the template.
        """
        template = self._choose_template(chat_template)
        direct = {name: kwargs.pop(name) for name in (*MEDIA_OPTIONS, *TEXT_OPTIONS, *OPTION_GROUPS) if name in kwargs}
        options = flatten_options(merge_options(direct, processor_kwargs or {}))
        if not tokenize:
            self._take_media_options(options)  # unused, but a wrong value is refused all the same
        if unknown := {*kwargs, *(["documents"] if documents else [])} - template_variables(template):
            refuse_unknown(unknown, MEDIA_OPTIONS | TEXT_OPTIONS | {"tools", "add_generation_prompt", "tokenize"})
        if continue_final_message and (add_generation_prompt or return_assistant_tokens_mask):
            raise ValueError("continue_final_message excludes add_generation_prompt and return_assistant_tokens_mask.")
        if sanitize_control_tokens and not tokenize:
            raise ValueError("sanitize_control_tokens needs tokenize=True: a string cannot show what was typed.")
        if return_assistant_tokens_mask and not (tokenize and return_dict and "endgeneration" in template):
            raise ValueError(
                "return_assistant_tokens_mask needs tokenize=True, return_dict=True and a template with "
                "{% generation %} blocks."
            )

        batched = is_batch(conversation)
        chats = [read_chat(each, MEDIA_OPTIONS) for each in (conversation if batched else [conversation])]
        protects = tokenize and sanitize_control_tokens is not False
        controls = ControlTokens(self.tokenizer, MEDIA_TOKENS) if protects else None
        mark: Callable[[str], str] = controls.mark if controls else str
        named_tokens = {name: mark(token) for name, token in self.tokenizer.special_tokens_map.items()}
        rendered: Any = render_jinja_template(
            [chat.messages for chat in chats],
            tools,
            documents,
            mark(template),
            return_assistant_tokens_mask,
            continue_final_message,
            add_generation_prompt,
            **named_tokens | kwargs,
        )
        prompts, answers = rendered
        if not tokenize:
            return prompts if batched else prompts[0]

        if return_assistant_tokens_mask:
            prompts = list(map(delimit_answers, prompts, answers))
        if controls:
            prompts = list(map(controls.mark_typed, prompts))
        if kwargs.get("for_training"):
            prompts = list(map(break_at_answers, prompts))
        images = [chat.images for chat in chats]
        videos = [[video for source in chat.videos for video in each_video(source)] for chat in chats]
        output = self._process(prompts, images, videos, options, return_assistant_tokens_mask, _decoded)
        return output if return_dict else output["input_ids"]

    def _choose_template(self, name_or_text: str | None) -> str:
        templates = self.chat_template if isinstance(self.chat_template, dict) else {"default": self.chat_template}
        if not (template := templates.get(name_or_text or "default", name_or_text)):
            raise ValueError("This processor has no default chat template. Pass chat_template=.")
        return str(template)


def _packaged_template() -> str | None:
    """None when this file runs as remote code: transformers copies no data files, and the checkpoint has its own."""
    path = Path(__file__).with_name("chat_template.jinja")
    return path.read_text(encoding="utf-8") if path.exists() else None


def _check_placeholders(
    prompts: list[str], token: str, media: Any, each: Callable[[Any], Iterable[Any]], is_one: Callable[[Any], bool]
) -> None:
    """`each` walks over the images or videos in `media`, and `is_one` tells whether a list is a single one."""
    kind, placeholders = token.strip("<>"), [prompt.count(token) for prompt in prompts]
    rows = media if isinstance(media, list | tuple) else ()
    if any(isinstance(row, list | tuple | None) and not is_one(row) for row in rows):
        if len(rows) != len(prompts):
            raise ValueError(f"There are {len(prompts)} prompts but {len(rows)} lists of {kind}s. Give one list each.")
        checks = [(f"Prompt {row}", count, rows[row]) for row, count in enumerate(placeholders)]
    else:
        checks = [("The text", sum(placeholders), media)]
    for subject, wanted, given in checks:
        if (count := sum(1 for _ in each(given))) != wanted:
            raise ValueError(f"{subject} has {wanted} {token} placeholder(s) but {count} {kind}(s).")
