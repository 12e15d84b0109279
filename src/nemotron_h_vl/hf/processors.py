"""What a processor needs to know that transformers keeps private."""

from collections.abc import Collection

from transformers.utils.chat_template_utils import _get_template_variables


def template_variables(template: str) -> set[str]:
    """The names that a chat template reads and does not set."""
    return set(_get_template_variables(template))


def is_from_pipeline(options: Collection[str]) -> bool:
    """Whether `pipeline` is the caller of the `from_pretrained` that was given these options."""
    return "_from_pipeline" in options
