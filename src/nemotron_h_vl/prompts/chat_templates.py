"""Render conversations with a chat template, to plain text or to marked text for `tokenizing.tokenize`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from nemotron_h_vl.hf.processors import template_variables
from nemotron_h_vl.media.limits import check_switch
from nemotron_h_vl.prompts.control_tokens import ControlTokens, break_at_answers, mark_answers
from nemotron_h_vl.prompts.messages import Chat
from nemotron_h_vl.prompts.options import MEDIA_OPTIONS, TEXT_OPTIONS, refuse_unknown

# A JSON schema, or a function that transformers makes one from.
Tool: TypeAlias = dict[str, Any] | Callable[..., Any]


def choose_template(templates: str | Mapping[str, str] | None, name_or_text: str | None) -> str:
    """`templates` is a processor's `chat_template`: one template, or several by name."""
    by_name = templates if isinstance(templates, Mapping) else {"default": templates}
    template = by_name.get(name_or_text or "default", name_or_text)
    if not template:
        raise ValueError(
            "This processor has no default chat template. Put the checkpoint's chat_template.jinja beside its "
            "tokenizer, or pass chat_template=."
        )
    return template


@dataclass(frozen=True)
class TemplateCall:
    """A template, and the arguments of `apply_chat_template` that decide what it writes."""

    template: str
    tools: Sequence[Tool] | None
    documents: Sequence[dict[str, str]] | None
    add_generation_prompt: bool
    continue_final_message: bool | str
    assistant_masks: bool
    variables: Mapping[str, Any]

    def __post_init__(self) -> None:
        given = set(self.variables)
        if self.documents:
            given.add("documents")
        unread = given - template_variables(self.template)
        if unread:
            refuse_unknown(unread, MEDIA_OPTIONS | TEXT_OPTIONS | {"tools", "add_generation_prompt", "tokenize"})
        if self.variables.get("enable_thinking") is not None:
            check_switch("enable_thinking", self.variables["enable_thinking"])
        if self.continue_final_message and (self.add_generation_prompt or self.assistant_masks):
            raise ValueError("continue_final_message excludes add_generation_prompt and return_assistant_tokens_mask.")

    @property
    def marks_answers(self) -> bool:
        """Whether `assistant_masks` can be had."""
        return "endgeneration" in self.template

    def render(
        self, chats: Sequence[Chat], tokenizer: PreTrainedTokenizerBase, escaped: ControlTokens | None
    ) -> list[str]:
        """A prompt for each chat. It is plain text unless tokens are `escaped` or assistant masks are asked for."""
        template = self.template
        named_tokens = tokenizer.special_tokens_map  # bos_token and the like
        if escaped is not None:
            template = escaped.mark(template)
            named_tokens = {name: escaped.mark(token) for name, token in named_tokens.items()}
        if self.assistant_masks:  # transformers' own tracking of the answers takes quadratic time
            template = mark_answers(template)
        rendered = render_jinja_template(
            [chat.messages for chat in chats],
            cast(Any, self.tools),
            cast(Any, self.documents),
            template,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
            **{**named_tokens, **self.variables},
        )
        return cast(list[str], rendered[0])

    def finish(self, prompts: list[str], escaped: ControlTokens | None) -> list[str]:
        """What `render` returned -> the prompts to tokenize."""
        if escaped is not None:
            prompts = [escaped.escape_unmarked(prompt) for prompt in prompts]
        if self.variables.get("for_training"):
            prompts = [break_at_answers(prompt) for prompt in prompts]
        return prompts
