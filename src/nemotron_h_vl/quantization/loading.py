"""Load a checkpoint with each tensor in the form that its files hold: ModelOpt's packed ones, and float32 ones."""

import copy
import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file

from nemotron_h_vl.hf.strict_loading import StrictPreTrainedModel
from nemotron_h_vl.quantization.modelopt import (
    declared_algorithm,
    find_scales,
    freeze,
    is_another_library,
    make_room,
    match_layout,
    read_settings,
)

# A Mamba layer's per-head values, which some checkpoints keep in float32 beside 16-bit matrices.
PER_HEAD_TENSORS = (".A_log", ".D", ".dt_bias")
HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


class QuantizablePreTrainedModel(StrictPreTrainedModel):
    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        source = pretrained_model_name_or_path
        if source is not None and not Path(source).is_file():
            kwargs = cls._plan_for_export(source, kwargs)
        return super().from_pretrained(source, *args, **kwargs)

    @classmethod
    def _plan_for_export(cls, source: Any, options: dict[str, Any]) -> dict[str, Any]:
        """For a ModelOpt export, the options with a config that tells `post_init` which matrices are packed.

        That has to be known before the files are opened, because `device_map="auto"` weighs the empty model.
        """
        hub = {name: options[name] for name in HUB_OPTIONS if name in options}
        hub |= {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        find: Callable[..., Any] = partial(cached_file, source, **hub)
        config: Any = options.get("config")
        rest = _without(options, "config")
        if not isinstance(config, PreTrainedConfig):
            if config is None and not find("config.json"):
                return options
            config_class: Any = cls.config_class
            config, unused = config_class.from_pretrained(
                config or source, return_unused_kwargs=True, **_without(rest, "quantization_config")
            )
            for_the_model = (*HUB_OPTIONS, "force_download", "trust_remote_code", "dtype", "torch_dtype")
            rest = unused | {name: options[name] for name in for_the_model if name in options}

        declared = getattr(config, "quantization_config", None)
        if is_another_library(declared):
            return options
        beside = read_settings(find("hf_quant_config.json"))
        declared_algorithm(declared, beside)
        scales = find_scales(tensor_names(find, options.get("variant")))
        if not (scales or declared):
            return options
        if options.get("quantization_config") is not None:
            raise ValueError(f"{source} is quantised already. Drop quantization_config, or load the BF16 checkpoint.")
        config = copy.deepcopy(config)
        config._export, config._hf_quant_config = (scales, declared), beside
        vars(config).pop("quantization_config", None)  # transformers would say that it skips the quantisation, or fail
        return rest | {"config": config}

    def post_init(self) -> None:
        scales, declared = vars(self.config).pop("_export", ((), None))
        make_room(self, scales)
        if declared:
            self.config.quantization_config = declared
        super().post_init()  # type: ignore[no-untyped-call]

    @staticmethod
    def _load_pretrained_model(
        model: PreTrainedModel,
        state_dict: Any,
        checkpoint_files: list[str] | None,
        load_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Tensors are cast to their parameter's dtype, so widen those that a 16-bit checkpoint keeps in float32."""
        stored = read_headers(checkpoint_files or ())
        dtypes = {name: dtype for name, (dtype, _) in stored.items()}
        if {"BF16", "F16"} & set(dtypes.values()):
            for name, parameter in model.named_parameters():
                if name.endswith(PER_HEAD_TENSORS) and dtypes.get(name) == "F32":
                    parameter.data = parameter.data.float()
        if getattr(model, "_hf_peft_config_loaded", False):  # from `load_adapter`, which copies a packed layer's dtype
            for name, parameter in model.named_parameters():
                if ".lora_" in name and parameter.dtype == torch.float8_e4m3fn:
                    parameter.data = parameter.data.float()
        elif not (load_config.is_quantized and load_config.hf_quantizer.pre_quantized):
            match_layout(model, stored)
        info = PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
        freeze(model)
        return info


def tensor_names(find: Callable[[str], Any], variant: str | None = None) -> list[str]:
    """Of a checkpoint in safetensors files. `find` gives the path of one of its files, or None."""
    tag = f".{variant}" if variant else ""
    if whole := find(f"model{tag}.safetensors"):
        return list(read_headers([whole]))
    index = find(f"model.safetensors.index{tag}.json")
    return list(json.loads(Path(index).read_text())["weight_map"]) if index else []


def read_headers(paths: Iterable[str]) -> dict[str, tuple[str, list[int]]]:
    """Each tensor's dtype and shape."""
    stored: dict[str, tuple[str, list[int]]] = {}
    for path in paths:
        if str(path).endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                stored |= {name: (tensor.get_dtype(), tensor.get_shape()) for name, tensor in slices.items()}
    return stored


def _without(options: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != name}
