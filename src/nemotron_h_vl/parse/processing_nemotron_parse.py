"""Pages and task prompts -> Parse's inputs."""

import os
import re
from collections.abc import Sequence
from typing import Any

from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.media.images import Images, each_image
from nemotron_h_vl.media.limits import FILE_LIMITS
from nemotron_h_vl.parse.image_processing_nemotron_parse import AUTO_MAP, NemotronParseImageProcessor, PageSettings
from nemotron_h_vl.parse.text_drafts import as_running_text
from nemotron_h_vl.prompts.foreign_options import FOREIGN_OPTIONS
from nemotron_h_vl.prompts.loading import load_with_settings
from nemotron_h_vl.prompts.options import flatten_options
from nemotron_h_vl.prompts.tokenizing import check_characters, is_far_too_long, tokenize, truncated_length

DEFAULT_PROMPT = "</s><s><predict_bbox><predict_classes><output_markdown><predict_text_in_pic>"
PAGE_TOKEN = "<pad>"  # vLLM's placeholder for the page, ahead of the prompt
MAX_PROMPT_TOKENS = 131_072  # far past the context: it only bounds the memory for tokenizing
CONTROL_TOKEN = re.compile(r"</?s>|<pad>|<bbox>|<(?:predict|output|no)_\w+>")
PAGE_OPTIONS = {*FILE_LIMITS, "content_hw"}
# It loops over the parts itself: otherwise vLLM would put a newline after the placeholder, which changes the output.
CHAT_TEMPLATE = """\
{%- if messages | length != 1 or messages[0]['role'] != 'user' -%}
    {{- raise_exception('Parse takes one user message, with a page and optionally a task prompt.') -}}
{%- endif -%}
{%- set found = namespace(pages='', task='') -%}
{%- for message in messages -%}
    {%- if message['content'] is string -%}
        {%- set found.task = message['content'] -%}
    {%- else -%}
        {%- for part in message['content'] -%}
            {%- if part['type'] == 'text' -%}
                {%- set found.task = found.task + part['text'] -%}
            {%- else -%}
                {%- set found.pages = found.pages + 'PAGE_TOKEN' -%}
            {%- endif -%}
        {%- endfor -%}
    {%- endif -%}
{%- endfor -%}
{{- found.pages + (found.task or 'DEFAULT_PROMPT') -}}
""".replace("PAGE_TOKEN", PAGE_TOKEN).replace("DEFAULT_PROMPT", DEFAULT_PROMPT)


class NemotronParseProcessor(SavesCode, ProcessorMixin):
    """One page goes with each prompt. It has no tokens in `input_ids`: the model puts its rows ahead of them."""

    image_processor: NemotronParseImageProcessor
    default_prompt = DEFAULT_PROMPT

    def __init__(
        self,
        image_processor: NemotronParseImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template or CHAT_TEMPLATE)  # type: ignore[no-untyped-call]
        tokenizer.chat_template = self.chat_template

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:  # type: ignore[override]
        """Takes `final_size` and the limits. A checkpoint that this class did not save gets this project's template."""
        return load_with_settings(
            super().from_pretrained, pretrained_model_name_or_path, kwargs, PageSettings, AUTO_MAP, CHAT_TEMPLATE
        )

    def __call__(
        self,
        images: Images = None,
        text: str | Sequence[Any] | None = None,
        videos: Any = None,
        audio: Any = None,
        **kwargs: Any,
    ) -> BatchFeature:
        """Returns `pixel_values`, `image_sizes` and `content_sizes`; and with `text`, `input_ids` and `attention_mask`.

        `text` is one prompt for all pages, or one each. The options are the limits, `content_hw` and the tokenizer's.
        """
        if list(each_image([videos, audio])):  # an empty list for each prompt counts as none
            raise ValueError("Parse takes pages and text, but no video or audio.")
        options = flatten_options(kwargs, PAGE_OPTIONS, FOREIGN_OPTIONS)
        return_tensors = options.pop("return_tensors", None)
        page_options = {name: value for name, value in options.items() if name in PAGE_OPTIONS and value is not None}
        text_options = {name: value for name, value in options.items() if name not in PAGE_OPTIONS}
        pages = list(each_image(images))

        output: dict[str, Any] = {}
        if text is not None:
            defaults = {
                "add_special_tokens": False,
                "padding": return_tensors is not None,
                "return_token_type_ids": False,
            }
            output |= self._tokenize(_prompts_for(text, len(pages)), defaults | text_options)
        if pages or text is None:
            output |= self.image_processor(pages, **page_options)  # type: ignore[arg-type]
        return BatchFeature(output, tensor_type=return_tensors)

    def post_process_image_text_to_text(
        self, generated_outputs: Any, skip_special_tokens: bool = True, **kwargs: Any
    ) -> list[str]:
        """For pipelines. Boxes and classes are special tokens too, but they are the answer, so they always stay."""
        if skip_special_tokens:
            added = self.tokenizer.get_added_vocab()
            controls = {index for token, index in added.items() if CONTROL_TOKEN.fullmatch(token)}
            generated_outputs = [
                [index for index in map(int, row) if index not in controls] for row in generated_outputs
            ]
        return [self.tokenizer.decode(row, skip_special_tokens=False, **kwargs) for row in generated_outputs]

    def draft_ids(self, text: str) -> list[int]:
        """For `generate`'s option of that name, from a text that is probably on the page, such as a PDF's own."""
        ids: list[int] = self.tokenizer.encode(as_running_text(text), add_special_tokens=False, verbose=False)
        return ids

    def _tokenize(self, prompts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        check_characters(prompts)
        max_length = truncated_length(self.tokenizer, options)
        is_bounded = max_length is not None and max_length <= MAX_PROMPT_TOKENS
        for row, prompt in enumerate(prompts):
            if not is_bounded and is_far_too_long(self.tokenizer, prompt, MAX_PROMPT_TOKENS):
                raise ValueError(f"Prompt {row} has over {MAX_PROMPT_TOKENS:,} tokens. Parse takes only a task prompt.")
        return tokenize(self.tokenizer, prompts, assistant_masks=False, **options)


def _prompts_for(text: str | Sequence[str], page_count: int) -> list[str]:
    """A prompt for each page, without the page's placeholder."""
    prompts = [text] * max(page_count, 1) if isinstance(text, str) else list(text)
    if page_count and len(prompts) != page_count:
        raise ValueError(f"There are {len(prompts)} prompt(s) and {page_count} page(s). Each takes one.")
    return [prompt.removeprefix(PAGE_TOKEN) for prompt in prompts]
