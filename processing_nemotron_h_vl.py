"""Text and images -> the model's inputs."""

import inspect
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin
from transformers.processing_utils import TextKwargs

from .image_processing import AUTO_MAP, ImageSettings, NemotronNanoVLV2ImageProcessor, each_image

IMAGE_TOKEN, IMAGE_START, IMAGE_END, VIDEO_TOKEN = "<image>", "<img>", "</img>", "<video>"

IMAGE_OPTIONS = {"max_num_tiles"}
TEXT_OPTIONS = set(TextKwargs.__annotations__) - {"return_mm_token_type_ids", "return_text_replacement_offsets"}
OPTION_GROUPS = ("text_kwargs", "images_kwargs", "common_kwargs")
LOAD_OPTIONS = {
    *ImageSettings.__annotations__,
    *("image_processor", "tokenizer", "chat_template", "config", "return_unused_kwargs"),
    *("cache_dir", "code_revision", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"),
    *("trust_remote_code", "use_fast", "backend", "fix_mistral_regex", "model_max_length", "add_bos_token"),
    *("padding_side", "truncation_side", "bos_token", "eos_token", "pad_token", "unk_token"),
    # The model's options, which scripts often pass to every from_pretrained alike.
    *("dtype", "torch_dtype", "device_map"),
}


class NemotronNanoVLV2Processor(ProcessorMixin):
    """Expands each `<image>` of a prompt to `<img>`, one `<image>` per token of its tiles, and `</img>`."""

    image_processor: NemotronNanoVLV2ImageProcessor
    _auto_class = "AutoProcessor"  # makes save_pretrained copy this code
    image_token = IMAGE_TOKEN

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
        self.image_token_id = tokenizer.convert_tokens_to_ids(IMAGE_TOKEN)
        if tokenizer.encode(IMAGE_TOKEN, add_special_tokens=False) != [self.image_token_id]:
            raise ValueError(f"The tokenizer has no {IMAGE_TOKEN} token. Use the tokenizer files of the checkpoint.")

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Takes `max_num_tiles`. A checkpoint that this class did not save gets this project's chat template."""
        if "_from_pipeline" not in kwargs:  # a pipeline passes on every option of the model
            _refuse_unknown((name for name in kwargs if not name.startswith("_")), LOAD_OPTIONS)
        settings = {name: kwargs.pop(name) for name in ImageSettings.__annotations__ if name in kwargs}
        loaded: Any = super().from_pretrained(pretrained_model_name_or_path, **kwargs)
        self = loaded[0] if isinstance(loaded, tuple) else loaded
        for name, value in settings.items():
            if value is not None:
                setattr(self.image_processor, name, value)
        named = getattr(self.image_processor, "auto_map", {}).get("AutoProcessor", "")
        if not named.endswith(AUTO_MAP["AutoProcessor"]) and not kwargs.get("chat_template"):
            self.chat_template = self.tokenizer.chat_template = _packaged_template() or self.chat_template
        if "padding_side" not in self.tokenizer.init_kwargs:
            self.tokenizer.padding_side = "left"  # either side is right, but generate warns about the other
        return loaded

    @property
    def max_num_tiles(self) -> int:
        """The most tiles for one image, thumbnail aside, unless a call says otherwise."""
        return self.image_processor.max_num_tiles

    @max_num_tiles.setter
    def max_num_tiles(self, limit: int) -> None:
        self.image_processor.max_num_tiles = limit

    def count_image_tokens(self, width: int, height: int, max_num_tiles: int | None = None) -> int:
        """The `<image>` tokens that an image of this size becomes. `<img>` and `</img>` are two more positions."""
        return self.image_processor.count_image_tokens(width, height, max_num_tiles)

    def largest_image_size(self, max_num_tiles: int | None = None) -> tuple[int, int]:
        """A (width, height) that gives the most tokens."""
        return self.image_processor.largest_image_size(max_num_tiles)

    def __call__(
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> BatchFeature:
        """Returns `input_ids` and `attention_mask` and, with images, `pixel_values` and `num_patches`.

        `images` is a list for each prompt, or one flat list in the order of the placeholders. The options are
        `max_num_tiles` and the tokenizer's.
        """
        options = self._flatten_options(kwargs)
        limit, return_tensors = options.pop("max_num_tiles", None), options.pop("return_tensors", None)
        prompts = [text] if isinstance(text, str) else list(text or ())
        if videos is not None or audio is not None or any(VIDEO_TOKEN in prompt for prompt in prompts):
            raise NotImplementedError("Only text and images are supported, not video or audio.")
        if not prompts:
            return self.image_processor.preprocess(images, limit, return_tensors)

        _check_placeholders(prompts, images)
        pixels = self.image_processor.preprocess(images, limit) if any(True for _ in each_image(images)) else {}
        counts = (tiles * self.image_processor.num_image_token for tiles in pixels.get("num_patches", ()))
        prompts = [re.sub(IMAGE_TOKEN, lambda _: _image_text(next(counts)), prompt) for prompt in prompts]
        options.setdefault("padding", return_tensors is not None)
        return BatchFeature({**self._tokenize(prompts, options), **pixels}, tensor_type=return_tensors)

    def _tokenize(self, prompts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        tokenizer = self.tokenizer
        if "add_special_tokens" not in options and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
            prompts = [prompt.removeprefix(tokenizer.bos_token) for prompt in prompts]  # or there would be two
        encoded = tokenizer(prompts, **options)
        for row, (prompt, ids) in enumerate(zip(prompts, encoded["input_ids"], strict=False)):
            if (kept := ids.count(self.image_token_id)) != (needed := prompt.count(IMAGE_TOKEN)):
                raise ValueError(
                    f"Truncation leaves {kept} of the {needed} image tokens of prompt {row}. Raise max_length, or "
                    "lower max_num_tiles."
                )
        return dict(encoded)

    def _flatten_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Options come flat, or in groups such as `images_kwargs={...}`."""
        options = {name: value for name, value in given.items() if name not in OPTION_GROUPS}
        for group in OPTION_GROUPS:
            options = _merge(options, given.get(group) or {})
        _refuse_unknown(options, IMAGE_OPTIONS | TEXT_OPTIONS)
        self.image_processor.tile_limit(options.get("max_num_tiles"))
        return options

    def apply_chat_template(  # type: ignore[override]
        self, conversation: Any, chat_template: str | None = None, **kwargs: Any
    ) -> Any:
        """transformers' method. The options of `__call__` may be given directly or in `processor_kwargs`."""
        if kwargs.get("return_assistant_tokens_mask"):
            raise NotImplementedError("return_assistant_tokens_mask is not supported.")
        direct = {name: kwargs.pop(name) for name in _options_of_call_only() if name in kwargs}
        options = self._flatten_options(_merge(direct, kwargs.pop("processor_kwargs", None) or {}))
        template_words = re.findall(r"\w+", str(chat_template or self.chat_template))
        if unknown := set(kwargs) - _options_of_template_method() - set(template_words):
            _refuse_unknown(unknown, _options_of_template_method() | _options_of_call_only())
        return super().apply_chat_template(conversation, chat_template, processor_kwargs=options, **kwargs)


def _options_of_template_method() -> set[str]:
    return set(inspect.signature(ProcessorMixin.apply_chat_template).parameters) - {"self", "kwargs"}


def _options_of_call_only() -> set[str]:
    return (IMAGE_OPTIONS | TEXT_OPTIONS | set(OPTION_GROUPS)) - _options_of_template_method()


def _packaged_template() -> str | None:
    """None when this file runs as remote code: transformers copies no data files, and the checkpoint has its own."""
    path = Path(__file__).with_name("chat_template.jinja")
    return path.read_text(encoding="utf-8") if path.exists() else None


def _image_text(tokens: int) -> str:
    return IMAGE_START + IMAGE_TOKEN * tokens + IMAGE_END


def _check_placeholders(prompts: list[str], images: Any) -> None:
    placeholders = [prompt.count(IMAGE_TOKEN) for prompt in prompts]
    by_row = isinstance(images, list | tuple) and any(isinstance(row, list | tuple | None) for row in images)
    if by_row and len(images) != len(prompts):
        raise ValueError(f"There are {len(prompts)} prompts but {len(images)} lists of images. Give one list each.")
    if by_row:
        checks = [(f"Prompt {row}", count, images[row]) for row, count in enumerate(placeholders)]
    else:
        checks = [("The text", sum(placeholders), images)]
    for subject, wanted, given in checks:
        if (count := sum(1 for _ in each_image(given))) != wanted:
            raise ValueError(f"{subject} has {wanted} {IMAGE_TOKEN} placeholder(s) but {count} image(s).")


def _merge(options: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    if twice := sorted(options.keys() & more.keys()):
        raise TypeError(f"{', '.join(twice)} was given twice, directly and in a group of options.")
    return options | more


def _refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(set(names) - set(known)):
        raise TypeError(f"Unknown option: {', '.join(unknown)}. The options are {', '.join(sorted(known))}.")
