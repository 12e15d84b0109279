"""Load a checkpoint with each tensor in the form that its files hold: ModelOpt's packed ones, and float32 ones."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from nemotron_h_vl.hf.private import find_file, has_adapter
from nemotron_h_vl.hf.strict_loading import Source, StrictPreTrainedModel
from nemotron_h_vl.quantization.headers import Header, read_headers, tensor_names
from nemotron_h_vl.quantization.modelopt import (
    SETTINGS_FILE,
    Settings,
    declared_algorithm,
    find_scales,
    is_another_library,
    match_layout,
    read_settings,
)
from nemotron_h_vl.quantization.quantizer import request_quantizer

Options = dict[str, Any]  # of `from_pretrained`

# What some checkpoints keep in float32 beside 16-bit matrices: a Mamba layer's per-head values, and a router.
SENSITIVE_TENSORS = (".A_log", ".D", ".dt_bias", ".gate.weight")
HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# The options that reading a config uses up, and that the model needs too.
SHARED_OPTIONS = (*HUB_OPTIONS, "force_download", "trust_remote_code", "dtype", "torch_dtype")


class QuantizablePreTrainedModel(StrictPreTrainedModel):
    _modelopt_settings: Settings | None = None  # an export's hf_quant_config.json, which vLLM looks for

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Source, *args: Any, **kwargs: Any) -> Any:
        source = pretrained_model_name_or_path
        if source is not None and not Path(source).is_file():
            kwargs = cls._choose_quantizer(source, kwargs)
        return super().from_pretrained(source, *args, **kwargs)

    @classmethod
    def _choose_quantizer(cls, source: str | os.PathLike[str], options: Options) -> Options:
        """For a ModelOpt export, the options with a config that names our quantizer. Otherwise they are unchanged.

        transformers chooses by config.json alone, and an export need not say anything there.
        """
        find = partial(find_file, source, **_pick(options, HUB_OPTIONS))
        if options.get("config") is None and not find("config.json"):
            return options
        config, other_options = cls._read_config(source, options)

        in_config = getattr(config, "quantization_config", None)
        if is_another_library(in_config):
            return options
        beside = read_settings(find(SETTINGS_FILE))
        declared_algorithm(in_config, beside)
        scales = find_scales(tensor_names(find, options.get("variant")))
        if not (scales or in_config):
            return options
        if options.get("quantization_config") is not None:
            raise ValueError(f"{source} is quantised already. Drop quantization_config, or load the BF16 checkpoint.")

        config = copy.deepcopy(config)
        config.quantization_config = request_quantizer(in_config, beside)
        return other_options | {"config": config}

    @classmethod
    def _read_config(cls, source: str | os.PathLike[str], options: Options) -> tuple[PreTrainedConfig, Options]:
        """The config that transformers would use, and the options that are left for the model."""
        given = options.get("config")
        if isinstance(given, PreTrainedConfig):
            return given, options
        for_config = {name: value for name, value in options.items() if name not in ("config", "quantization_config")}
        config_class: Any = cls.config_class
        config, unused = config_class.from_pretrained(given or source, return_unused_kwargs=True, **for_config)
        return config, unused | _pick(options, SHARED_OPTIONS)

    def _prepare_parameters(self, files: Sequence[str], has_quantizer: bool) -> None:
        headers = read_headers(files)
        _keep_float32(self, headers)
        if has_adapter(self):
            _widen_adapters(self)
        elif not has_quantizer:
            match_layout(self, headers)

    def _files_to_save(self) -> dict[str, bytes]:
        files = super()._files_to_save()
        if self._modelopt_settings and not has_adapter(self):
            files[SETTINGS_FILE] = (json.dumps(self._modelopt_settings, indent=2) + "\n").encode()
        return files


def _keep_float32(model: nn.Module, headers: Mapping[str, Header]) -> None:
    """Widen the sensitive parameters that a 16-bit checkpoint stores in float32."""
    if not any(header.dtype in ("BF16", "F16") for header in headers.values()):
        return
    in_float32 = {name for name, header in headers.items() if header.dtype == "F32"}
    for name, parameter in model.named_parameters():
        if name in in_float32 and name.endswith(SENSITIVE_TENSORS):
            parameter.data = parameter.data.float()


def _widen_adapters(model: nn.Module) -> None:
    """PEFT gives a LoRA matrix the dtype of the layer that it adapts, even FP8."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name and parameter.dtype == torch.float8_e4m3fn:
            parameter.data = parameter.data.float()


def _pick(options: Options, names: Sequence[str]) -> Options:
    return {name: options[name] for name in names if name in options}
