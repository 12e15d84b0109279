"""Pages and task prompts -> Parse's inputs."""

from typing import Any

from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.media.images import each_image
from nemotron_h_vl.media.limits import FILE_LIMITS
from nemotron_h_vl.parse.image_processing_nemotron_parse import AUTO_MAP, NemotronParseImageProcessor, PageSettings
from nemotron_h_vl.prompts.options import flatten_options, load_with_settings

DEFAULT_PROMPT = "</s><s><predict_bbox><predict_classes><output_markdown><predict_text_in_pic>"
PAGE_TOKEN = "<pad>"  # vLLM's placeholder for the page, ahead of the prompt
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
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Takes `final_size` and the limits. A checkpoint that this class did not save gets this project's template."""
        return load_with_settings(
            super().from_pretrained, pretrained_model_name_or_path, kwargs, PageSettings, AUTO_MAP, CHAT_TEMPLATE
        )

    def __call__(
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> BatchFeature:
        """Returns `pixel_values`, `image_sizes` and `content_sizes`; and with `text`, `input_ids` and `attention_mask`.

        `text` is one prompt for all pages, or one each. The options are the limits, `content_hw` and the tokenizer's.
        """
        if next(each_image([videos, audio]), None) is not None:
            raise ValueError("Parse takes pages and text, but no video or audio.")
        options = flatten_options(kwargs, PAGE_OPTIONS)
        pages, return_tensors = list(each_image(images)), options.pop("return_tensors", None)
        for_pages = {name: value for name in PAGE_OPTIONS if (value := options.pop(name, None)) is not None}
        output: dict[str, Any] = {}
        if text is not None:
            prompts = [text] * max(len(pages), 1) if isinstance(text, str) else list(text)
            if pages and len(prompts) != len(pages):
                raise ValueError(f"There are {len(prompts)} prompt(s) and {len(pages)} page(s). Each takes one.")
            defaults = {
                "add_special_tokens": False,
                "padding": return_tensors is not None,
                "return_token_type_ids": False,
            }
            output |= self.tokenizer([prompt.removeprefix(PAGE_TOKEN) for prompt in prompts], **defaults | options)
        if pages or text is None:
            output |= self.image_processor(pages, **for_pages)
        return BatchFeature(output, tensor_type=return_tensors)
