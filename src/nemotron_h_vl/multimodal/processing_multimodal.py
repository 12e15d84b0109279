"""Text and media -> a model's inputs. A subclass names its placeholders, and says what each becomes."""

import os
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple, cast

from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.media.images import Images, each_image
from nemotron_h_vl.media.limits import LIMIT_NAMES
from nemotron_h_vl.media.tiled import KINDS, Kind, Tiled
from nemotron_h_vl.media.videos import Videos, each_video, with_metadata
from nemotron_h_vl.multimodal.image_settings import LimitedImageProcessor
from nemotron_h_vl.multimodal.reading import MediaReader, Opened
from nemotron_h_vl.prompts.chat_templates import TemplateCall, Tool, choose_template
from nemotron_h_vl.prompts.control_tokens import BREAK, ControlTokens
from nemotron_h_vl.prompts.foreign_options import Fixed, is_empty
from nemotron_h_vl.prompts.messages import Chat, GivenChat, is_batch, no_encoder_error, prompt_text, read_chat
from nemotron_h_vl.prompts.options import flatten_options, split_template_keywords
from nemotron_h_vl.prompts.placeholders import (
    arrange,
    check_image_placeholders,
    check_video_placeholders,
    expand_placeholders,
)
from nemotron_h_vl.prompts.tokenizing import check_characters, encode, is_far_too_long, tokenize, truncated_length

MAX_CHARACTERS_PER_TOKEN = 100  # more than any real text averages


class Sources(NamedTuple):
    """Each has a list for each prompt, or is one flat list in the order of the placeholders."""

    images: Images
    videos: Videos
    sounds: Any


class MultimodalProcessor(SavesCode, ProcessorMixin):
    image_processor: LimitedImageProcessor
    reader_class: ClassVar[type[MediaReader]]
    placeholders: ClassVar[Mapping[Kind, str]]  # what stands for each kind in a prompt, before it is expanded
    media_tokens: ClassVar[Collection[str]]  # the placeholders, and the brackets around them
    media_options: ClassVar[Collection[str]]
    foreign_options: ClassVar[Mapping[str, Fixed]]
    shared_settings: ClassVar[Collection[str]] = (*LIMIT_NAMES, "for_vllm")
    low_detail: ClassVar[tuple[str, int]]  # the option, and its value, that make any image about 256 tokens
    turn_token: ClassVar[str]  # it starts the generation prompt
    end_of_turn: ClassVar[str]
    default_response_template: ClassVar[dict[str, Any]]
    tool_call_format: ClassVar[str] = "json"  # or "xml"
    finds_answers: ClassVar[bool] = False  # for training, without help from the template

    def __init__(
        self,
        image_processor: LimitedImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)  # type: ignore[no-untyped-call]
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.unk_token or tokenizer.eos_token
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        tokenizer.response_template = tokenizer.response_template or deepcopy(self.default_response_template)

    @property
    def media_kinds(self) -> Collection[Kind]:
        """Those that the model takes."""
        return self.placeholders.keys()

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """The default response template is not saved: a pipeline whose tokenizer has one returns special tokens."""
        tokenizer = self.tokenizer
        response_template = tokenizer.response_template
        if response_template == self.default_response_template:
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
        closers = [token for token in (self.end_of_turn, self.tokenizer.eos_token, self.tokenizer.pad_token) if token]
        return [_without_endings(text, closers) for text in texts]

    # The `shared_settings` are attributes of this object too, but the image processor holds and saves them.
    def __getattr__(self, name: str) -> Any:
        if name in self.shared_settings:
            return getattr(self.image_processor, name)
        return self.__getattribute__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.shared_settings:
            setattr(self.image_processor, name, value)
        else:
            super().__setattr__(name, value)

    def __call__(
        self,
        images: Images = None,
        text: str | Sequence[Any] | None = None,
        videos: Videos = None,
        audio: Any = None,
        **kwargs: Any,
    ) -> BatchFeature:
        """Returns `input_ids` and `attention_mask`, and the model's arguments for the media.

        `images`, `videos` and `audio` each have a list for each prompt, or are one flat list in the order of the
        placeholders. The options are the `media_options` and the tokenizer's.
        """
        options = flatten_options(kwargs, self.media_options, self.foreign_options)
        prompts = [text] if isinstance(text, str) else list(text or ())
        self._check_text(prompts, options)
        return self._process(prompts, Sources(images, videos, audio), options)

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
        options, variables = split_template_keywords(kwargs, processor_kwargs, self.media_options, self.foreign_options)
        call = self._template_call(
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
        if return_assistant_tokens_mask and not (tokenize and return_dict and call.marks_answers):
            raise ValueError(
                "return_assistant_tokens_mask needs tokenize=True, return_dict=True and a template with "
                "{% generation %} blocks."
            )
        batched = is_batch(conversation)
        conversations = cast(Sequence[GivenChat], conversation if batched else [conversation])
        chats = [read_chat(messages, self.media_options) for messages in conversations]
        self._check_kinds({kind for chat in chats for kind in chat.kinds()})

        if not tokenize:
            self._reader(options)  # unused, but a wrong value is refused all the same
            prompts = call.render(chats, self.tokenizer, escaped=None)
            return prompts if batched else prompts[0]

        self._check_text([prompt_text(chat) for chat in chats], options)  # the template is slow on a flood of flags
        escaped = None if sanitize_control_tokens is False else ControlTokens(self.tokenizer, self.media_tokens)
        prompts = call.render(chats, self.tokenizer, escaped)
        self._check_text(prompts, options)
        prompts = call.finish(prompts, escaped)
        sources = Sources(
            images=[chat.images for chat in chats],
            videos=[_videos_of(chat) for chat in chats],
            sounds=[chat.sounds for chat in chats],
        )
        output = self._process(prompts, sources, options, return_assistant_tokens_mask, _skip_pixels)
        if tools:
            output = self._for_tool_use(output, prompts)
        return output if return_dict else output["input_ids"]

    def _check_text(self, prompts: list[str], options: dict[str, Any]) -> None:
        """Before any work whose memory grows with the text."""
        check_characters(prompts)
        reader = self._reader(dict(options))
        limit = reader.limits.max_prompt_tokens
        max_length = truncated_length(self.tokenizer, options)
        if max_length is not None and max_length <= limit:
            return
        for row, prompt in enumerate(prompts):
            tokens = len(prompt) // MAX_CHARACTERS_PER_TOKEN
            if tokens <= limit and is_far_too_long(self.tokenizer, prompt, limit):
                tokens = limit + 1
            _check_tokens(reader, tokens, f"Prompt {row} has at least")

    def _reader(self, options: dict[str, Any]) -> MediaReader:
        """Removes from `options` what it uses."""
        return self.reader_class(self.image_processor, options)

    def _check_kinds(self, kinds: Collection[str]) -> None:
        for kind in KINDS:
            if kind in kinds and kind not in self.media_kinds:
                raise no_encoder_error(kind)

    def _template_call(self, **arguments: Any) -> TemplateCall:
        return TemplateCall(**arguments)

    def _process(
        self,
        prompts: list[str],
        sources: Sources,
        options: dict[str, Any],
        assistant_masks: bool = False,
        skip_pixels: bool = False,
    ) -> BatchFeature:
        """Everything is counted and checked against the limits before anything is decoded.

        `skip_pixels` is for a caller whose media are all `Tiled`, and who needs no second copy of them. The output
        then has them under "media", in the order of the placeholders.
        """
        reader = self._reader(options)
        return_tensors = options.pop("return_tensors", None)
        rows = self._open(prompts, sources, options.pop("video_metadata", None), reader)
        for row in rows:
            reader.fit_together(row)
        items = [item for row in rows for item in row]
        if not (prompts or items):
            raise ValueError("There is no text, image or video to process.")
        self._check_size(prompts, rows, reader, is_truncated=bool(options.get("truncation")))

        # Ahead of their text, since damaged frames are found only now.
        media, output = (cast(list[Tiled], items), {}) if skip_pixels else reader.decode_and_join(items)
        if prompts:
            options.setdefault("padding", return_tensors is not None)
            output = self._tokenize(self._expand(prompts, media), options, assistant_masks, reader) | output
        inputs = self._make_inputs(output, return_tensors)
        if skip_pixels:
            inputs["media"] = media
        return inputs

    def _open(self, prompts: list[str], sources: Sources, metadata: object, reader: MediaReader) -> list[list[Opened]]:
        """The media of each prompt, in the order of its placeholders. Without prompts, all are in one row."""
        self._check_kinds([] if is_empty(sources.sounds) else ["audio"])
        if prompts:
            check_image_placeholders(prompts, self.placeholders["image"], sources.images)
            check_video_placeholders(prompts, self.placeholders["video"], sources.videos)
        opened = {
            "image": [reader.open("image", image) for image in each_image(sources.images)],
            "video": [reader.open("video", *video) for video in with_metadata(sources.videos, metadata)],
            "audio": self._open_sounds(prompts, sources.sounds, reader),
        }
        if not prompts:
            return [[item for kind in KINDS for item in opened[kind]]]
        return arrange(prompts, {token: opened[kind] for kind, token in self.placeholders.items()})

    def _open_sounds(self, prompts: list[str], sounds: Any, reader: MediaReader) -> list[Opened]:
        return []

    def _check_size(
        self, prompts: list[str], rows: list[list[Opened]], reader: MediaReader, is_truncated: bool
    ) -> None:
        """By lower bounds, which need no decoding or tokenizing."""
        total = reader.total_size(item for row in rows for item in row)
        reader.check_totals(total, "The call has", "split the batch")
        for row, prompt in enumerate(prompts):
            tokens = reader.total_size(rows[row]).tokens
            if not is_truncated:
                tokens += len(prompt) // MAX_CHARACTERS_PER_TOKEN
            _check_tokens(reader, tokens, f"Prompt {row} has at least")

    def _expand(self, prompts: list[str], media: Sequence[Tiled]) -> list[str]:
        replacements: dict[str, list[str]] = {token: [] for token in self.placeholders.values()}
        for item in media:
            replacements[self.placeholders[item.kind]].append(self._text_for(item))
        return expand_placeholders(prompts, replacements)

    def _text_for(self, item: Tiled) -> str:
        """What its placeholder becomes."""
        raise NotImplementedError

    def _make_inputs(self, output: dict[str, Any], return_tensors: str | None) -> BatchFeature:
        return BatchFeature(output, return_tensors)

    def _for_tool_use(self, output: BatchFeature, prompts: list[str]) -> BatchFeature:
        return output

    def _escape_placeholders(self, text: str) -> str:
        """Its placeholders stay plain text, even in a call with `sanitize_control_tokens=False`."""
        for token in self.placeholders.values():
            text = text.replace(token, token[:-1] + BREAK + token[-1])
        return text

    def _tokenize(
        self, prompts: list[str], options: dict[str, Any], assistant_masks: bool, reader: MediaReader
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
            for kind, token in self.placeholders.items():
                kept = ids.count(tokenizer.convert_tokens_to_ids(token)) if token in prompt else 0
                _check_none_truncated(row, kind, kept, prompt.count(token), reader.shorten)
            tokens = sum(encoded["attention_mask"][row]) if "attention_mask" in encoded else len(ids)
            _check_tokens(reader, tokens, f"Prompt {row} has")
        return encoded


def _check_tokens(reader: MediaReader, tokens: int, subject: str) -> None:
    reader.limits.enforce("max_prompt_tokens", tokens, f"{subject} {tokens:,} tokens", reader.shorten)


def _videos_of(chat: Chat) -> list[Videos]:
    """Each part is read by itself, so that parts that each hold an image are not taken for the frames of a video."""
    videos: list[Videos] = []
    for source in chat.videos:
        videos += each_video(source)
    return videos


def _check_none_truncated(row: int, kind: str, kept: int, needed: int, shorten: str) -> None:
    if kept != needed:
        raise ValueError(
            f"Truncation leaves {kept} of the {needed} {kind} tokens of prompt {row}. Raise max_length, or {shorten}."
        )


def _without_endings(text: str, endings: list[str]) -> str:
    while text.endswith(tuple(endings)):
        for ending in endings:
            text = text.removesuffix(ending)
    return text
