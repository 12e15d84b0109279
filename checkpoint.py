"""Load every tensor of a checkpoint exactly, or refuse the checkpoint."""

from collections.abc import Collection
from typing import Any, Self

from safetensors import safe_open
from transformers import PreTrainedModel

# A Mamba layer's per-head values, which some checkpoints keep in float32 beside 16-bit matrices.
PER_HEAD_TENSORS = (".A_log", ".D", ".dt_bias")


class StrictPreTrainedModel(PreTrainedModel):
    """transformers would fill a missing tensor with random values and drop an extra one, with only a log message."""

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        loaded: Any = super().from_pretrained(*args, output_loading_info=True, **kwargs)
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
                f"The model has no place for {_list(extra)} in the checkpoint {model.name_or_path}. It may be a "
                "quantised export, which is not supported, or its config.json may describe another model."
            )
        return (model, info) if output_loading_info else model

    @staticmethod
    def _load_pretrained_model(
        model: PreTrainedModel, state_dict: Any, checkpoint_files: list[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Tensors are cast to their parameter's dtype, so widen those that a 16-bit checkpoint keeps in float32."""
        stored: dict[str, str] = {}
        for path in checkpoint_files or ():
            if str(path).endswith(".safetensors"):
                with safe_open(path, "pt") as file:
                    stored |= {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        if {"BF16", "F16"} & set(stored.values()):
            for name, parameter in model.named_parameters():
                if name.endswith(PER_HEAD_TENSORS) and stored.get(name) == "F32":
                    parameter.data = parameter.data.float()
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, *args, **kwargs)


def _list(names: Collection[str], most: int = 5) -> str:
    shown = ", ".join(sorted(names)[:most]) + (", ..." if len(names) > most else "")
    return f"{len(names)} tensor{'s' * (len(names) > 1)} ({shown})"
