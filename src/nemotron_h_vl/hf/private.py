"""Functions, options and registries of transformers that have no public counterpart."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file

Model = TypeVar("Model", bound=PreTrainedModel)


def find_file(source: str | os.PathLike[str], name: str, /, **hub_options: Any) -> str | None:
    """The path of a file of this folder or repo. None if it has none, or if it is not cached and the Hub is away."""
    return cached_file(
        source,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub_options,
    )


def model_from_config(model_class: type[Model], config: PreTrainedConfig, **options: Any) -> Model:
    """What `AutoModel.from_config` does, for a class that need not be registered."""
    model: Model = model_class._from_config(config, **options)  # type: ignore[no-untyped-call]
    return model


def has_adapter(model: PreTrainedModel) -> bool:
    """Whether `load_adapter` or `add_adapter` has been called. Then `save_pretrained` writes only the adapter."""
    return bool(model._hf_peft_config_loaded)


def unregister(config_class: type[PreTrainedConfig], model_auto_classes: Iterable[str]) -> None:
    """Undo the `register` calls of the Auto classes for this config."""
    transformers.CONFIG_MAPPING._extra_content.pop(config_class.model_type, None)
    mappings = [getattr(transformers, name)._model_mapping for name in model_auto_classes]
    for kind in ("IMAGE_PROCESSOR", "PROCESSOR", "VIDEO_PROCESSOR"):
        mappings.append(getattr(transformers, f"{kind}_MAPPING"))
    for mapping in mappings:
        mapping._extra_content.pop(config_class, None)


def skip_initialization(parameter: nn.Parameter) -> None:
    """Loading draws every parameter without this mark at random, an offloaded one included."""
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]
