"""Load every tensor of a checkpoint exactly, or refuse the checkpoint."""

import copy
import os
import re
from collections.abc import Collection, Sequence
from typing import Any, Self

from transformers import PreTrainedModel

from nemotron_h_vl.hf.remote_code import SavesModelCode

Source = str | os.PathLike[str] | None
CAUSAL_NAME = "NemotronHForCausalLM"
BITSANDBYTES_CPU_BLOCK = 32


class StrictPreTrainedModel(SavesModelCode, PreTrainedModel):
    """transformers would fill a missing tensor with random values and drop an extra one, with only a log message."""

    _not_quantized: tuple[str, ...] = ()  # the modules that bitsandbytes leaves alone by default

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Source, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        options = _spare_modules(kwargs, cls._not_quantized)
        loaded: Any = super().from_pretrained(pretrained_model_name_or_path, *args, output_loading_info=True, **options)
        model: Self
        model, info = loaded
        _check_loaded(model, info["missing_keys"], info["unexpected_keys"])
        _avoid_failing_4bit_kernel(model)
        return (model, info) if output_loading_info else model

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: list[str] | None, load_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The only public hook at this point is a quantizer's.

        A model has at most one, which may be bitsandbytes', and having one turns off sharded loading for ZeRO-3 and
        FSDP. Nor does `load_adapter` call it.
        """
        quantizer = load_config.hf_quantizer
        model._prepare_parameters(checkpoint_files or (), quantizer is not None and quantizer.pre_quantized)
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    def _prepare_parameters(self, files: Sequence[str], has_quantizer: bool) -> None:
        """Called before the tensors of a checkpoint or an adapter are read, and cast to their parameters' dtypes.

        `has_quantizer` says that the files are quantised, and that a quantizer has made the layers for them.
        """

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


def check_tensor_names(model: PreTrainedModel, stored: Collection[str]) -> None:
    """Refuse beforehand the names that loading would refuse. The model may be empty."""
    expected = model.state_dict().keys()
    missing = expected - model.all_tied_weights_keys.keys() - set(stored)
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    unexpected = []
    for name in set(stored) - expected:
        if not any(re.search(pattern, name) for pattern in ignored):
            unexpected.append(name)
    _check_loaded(model, missing, unexpected)


def _check_loaded(model: PreTrainedModel, missing: Collection[str], unexpected: Collection[str]) -> None:
    if missing:
        raise ValueError(
            f"The checkpoint {model.name_or_path} is missing {_list(missing)}. Its download may be incomplete, or "
            "its config.json may describe another model."
        )
    parts = tuple(f"{name}." for name, _ in model.named_children())
    extra = [name for name in unexpected if name.startswith(parts)]
    if extra:
        raise ValueError(
            f"The model has no place for {_list(extra)} in the checkpoint {model.name_or_path}. It may be "
            "quantised in a format that is not supported, or its config.json may describe another model."
        )


def _spare_modules(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Fill in a `BitsAndBytesConfig` that names no modules to skip. transformers would skip only the head."""
    settings: Any = copy.copy(options.get("quantization_config"))
    if getattr(settings, "llm_int8_skip_modules", ()) is not None:
        return options
    settings.llm_int8_skip_modules = list(names)
    return options | {"quantization_config": settings}


def _avoid_failing_4bit_kernel(model: PreTrainedModel) -> None:
    """bitsandbytes takes its AVX512-BF16 kernel for any layer, and fails unless the outputs fill whole blocks."""
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu") and layer.out_features % BITSANDBYTES_CPU_BLOCK:
            layer.support_avx512bf16_for_cpu = False


def _list(names: Collection[str], most: int = 5) -> str:
    shown = sorted(names)[:most]
    if len(names) > most:
        shown.append("...")
    noun = "tensor" if len(names) == 1 else "tensors"
    return f"{len(names)} {noun} ({', '.join(shown)})"
