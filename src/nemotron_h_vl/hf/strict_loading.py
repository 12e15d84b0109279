"""Load every tensor of a checkpoint exactly, or refuse the checkpoint."""

import copy
from collections.abc import Collection
from typing import Any, Self

from transformers import PreTrainedModel

from nemotron_h_vl.hf.remote_code import SavesCode

CAUSAL_NAME = "NemotronHForCausalLM"


class StrictPreTrainedModel(SavesCode, PreTrainedModel):
    """transformers would fill a missing tensor with random values and drop an extra one, with only a log message."""

    _not_quantized: tuple[str, ...] = ()  # the modules that bitsandbytes leaves alone by default

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        options = _spare_modules(kwargs, cls._not_quantized)
        loaded: Any = super().from_pretrained(pretrained_model_name_or_path, *args, output_loading_info=True, **options)
        model: Self
        model, info = loaded
        if missing := info["missing_keys"]:
            raise ValueError(
                f"The checkpoint {model.name_or_path} is missing {_list(missing)}. Its download may be incomplete, or "
                "its config.json may describe another model."
            )
        parts = tuple(f"{name}." for name, _ in model.named_children())
        if extra := [name for name in info["unexpected_keys"] if name.startswith(parts)]:
            raise ValueError(
                f"The model has no place for {_list(extra)} in the checkpoint {model.name_or_path}. It may be "
                "quantised in a format that is not supported, or its config.json may describe another model."
            )
        return (model, info) if output_loading_info else model

    def _get_name(self) -> str:
        """To smooth labels, Trainer computes the loss itself, and shifts them only if it knows this name as causal."""
        return CAUSAL_NAME if self.loss_type == "ForCausalLM" else type(self).__name__

    def __repr__(self) -> str:
        return type(self).__name__ + super().__repr__().removeprefix(self._get_name())

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        states = (getattr(parameter, "quant_state", None) for parameter in self.parameters())
        if any(getattr(state, "packing_format_for_cpu", False) for state in states):
            raise ValueError(
                "bitsandbytes has rearranged the 4-bit weights to run them on this CPU, and would save their scales "
                "in the wrong order. Load the model again, and save it before running it."
            )
        super().save_pretrained(*args, **kwargs)


def _spare_modules(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Fill in a `BitsAndBytesConfig` that names no modules to skip. transformers would skip only the head."""
    settings: Any = copy.copy(options.get("quantization_config"))
    if getattr(settings, "llm_int8_skip_modules", ()) is not None:
        return options
    settings.llm_int8_skip_modules = list(names)
    return options | {"quantization_config": settings}


def _list(names: Collection[str], most: int = 5) -> str:
    shown = ", ".join(sorted(names)[:most]) + (", ..." if len(names) > most else "")
    return f"{len(names)} tensor{'s' * (len(names) > 1)} ({shown})"
