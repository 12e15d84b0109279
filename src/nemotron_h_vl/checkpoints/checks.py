"""Whether a checkpoint's config, tensors and processor fit together. None of it needs the weights' values."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from transformers import PreTrainedConfig, PreTrainedModel

from nemotron_h_vl.checkpoints.exhaustion import is_out_of_memory
from nemotron_h_vl.hf.strict_loading import check_tensor_names
from nemotron_h_vl.multimodal.configuration_multimodal import MultimodalConfig
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.quantization.headers import Header
from nemotron_h_vl.quantization.modelopt import find_scales, is_another_library, make_room, match_layout

# For a key that is annotated with one of these: what JSON may give, and the words for it.
JSON_TYPES: dict[object, tuple[tuple[type, ...], str]] = {
    bool: ((bool, NoneType), "true or false"),
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
    str: ((str,), "a string"),
    list: ((list,), "a list"),
    Sequence: ((list,), "a list"),
    dict: ((dict,), "an object"),
}
NOT_A_SIZE = re.compile("token|num_extra_heads")  # the other integers of a config start at 1


@contextmanager
def blaming(subject: str, way_out: str = "Correct it, or fetch it again.") -> Iterator[None]:
    """For a block that only interprets files. A library may raise anything there, and seldom says in which file."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(f"{subject} cannot be used: {' '.join(cause.split()).rstrip('.')}. {way_out}") from error


def check_config(config_class: type[PreTrainedConfig], saved: Mapping[str, object], prefix: str = "") -> None:
    """Hold the content of config.json to the annotations of the class, and of its parts."""
    parts = config_class.sub_configs
    annotations: dict[str, Any] = {}
    for cls in reversed(config_class.__mro__):
        if cls is not PreTrainedConfig:
            annotations |= inspect.get_annotations(cls)
    annotations |= dict.fromkeys(parts, dict)
    for key in annotations:
        if getattr(config_class, key) is None:
            annotations[key] |= None
    check_values(annotations | {"model_type": str, "auto_map": dict}, saved, prefix)
    for key, part_class in parts.items():
        part = saved.get(key)
        if isinstance(part, dict):
            check_config(part_class, part, f"{prefix}{key}.")


def check_values(annotations: Mapping[str, object], saved: Mapping[str, object], prefix: str = "") -> None:
    for key, annotation in annotations.items():
        if key in saved:
            _check_value(prefix + key, saved[key], annotation)


def _check_value(key: str, value: object, annotation: object) -> None:
    choices = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if value is None and NoneType in choices:
        return
    kinds = {get_origin(choice) or choice: choice for choice in choices}
    rules = [JSON_TYPES[kind] for kind in kinds if kind in JSON_TYPES]
    if rules and not any(type(value) in types for types, _ in rules):
        raise ValueError(f"{key!r} is {value!r}, and must be {' or '.join(words for _, words in rules)}.")
    if int in kinds and isinstance(value, int) and value < 1 and not NOT_A_SIZE.search(key):
        raise ValueError(f"{key!r} is {value}, and must be 1 or more.")
    if isinstance(value, list):
        for item_annotation in get_args(kinds.get(list) or kinds.get(Sequence)):
            for index, item in enumerate(value):
                _check_value(f"{key}[{index}]", item, item_annotation)


def check_tensors(model: PreTrainedModel, headers: Mapping[str, Header]) -> None:
    """Refuse what loading would. `model` is empty, and is given the checkpoint's packed layers."""
    if is_another_library(getattr(model.config, "quantization_config", None)):
        # It adds tensors of its own, and gives a matrix a shape of its own.
        known = model.state_dict().keys()
        check_tensor_names(model, known & headers.keys())
        return
    make_room(model, find_scales(headers))
    match_layout(model, headers)
    check_tensor_names(model, headers)
    for name, tensor in model.state_dict().items():
        if name in headers and headers[name].shape != list(tensor.shape):
            raise ValueError(
                f"In {model.name_or_path}, {name} has the shape {headers[name].shape}, and config.json makes it "
                f"{list(tensor.shape)}. Use the config.json that was saved with these weights."
            )


def check_processor(processor: MultimodalProcessor, config: MultimodalConfig, name: str) -> None:
    pairs = {"the id of <image> (img_context_token_id)": (config.img_context_token_id, processor.image_token_id)}
    pairs |= config.shared_with(processor)
    for subject, (in_config, in_processor) in pairs.items():
        if in_config != in_processor:
            raise ValueError(
                f"In {name}, {subject} is {in_config} in config.json, and {in_processor} in the processor's files. "
                "Use the tokenizer and the processor that were saved with this model."
            )
