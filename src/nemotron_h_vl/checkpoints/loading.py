"""Open a checkpoint, and say what stands in the way before downloading or loading its weights."""

import json
import logging
from pathlib import Path
from typing import ClassVar, Generic, TypeVar, cast

import torch
from safetensors import safe_open
from transformers import AutoProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from nemotron_h_vl.checkpoints.finding import MODEL_ARGUMENT, find_checkpoint, read_config
from nemotron_h_vl.checkpoints.memory import free_memory
from nemotron_h_vl.checkpoints.registration import register
from nemotron_h_vl.hf.private import model_from_config
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.modeling_nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseConfig
from nemotron_h_vl.parse.modeling_nemotron_parse import RadioMBartPrefixForCausalLM
from nemotron_h_vl.parse.processing_nemotron_parse import NemotronParseProcessor
from nemotron_h_vl.quantization.headers import tensor_names
from nemotron_h_vl.quantization.modelopt import (
    declared_algorithm,
    find_scales,
    is_another_library,
    make_room,
    read_settings,
)

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
VISION_PREFIXES = ("vision_model.", "mlp1.")
WORKING_MEMORY = 0.08  # beside the weights, as a share of their unquantised size: 2.1 GB for the 12B model

Config = TypeVar("Config", bound=PreTrainedConfig)
Model = TypeVar("Model", bound=PreTrainedModel)
Processor = TypeVar("Processor", bound=ProcessorMixin)


class Checkpoint(Generic[Config, Model, Processor]):
    """A folder, a repo id or "demo". Opening it fetches the settings; the weights are fetched once they are needed.

    `argument` is what error messages call `name`. Changes to `config` apply to the model that is then loaded.
    """

    title: ClassVar[str]
    advice_if_too_large: ClassVar[str] = "Use a machine with more."
    config_class: type[Config]
    model_class: type[Model]

    def __init__(self, name: str, argument: str = MODEL_ARGUMENT) -> None:
        register()
        self.name = name
        self.argument = argument
        self.fetch()
        saved = read_config(self.folder)
        model_type = saved.get("model_type")
        if model_type != self.config_class.model_type:
            raise ValueError(f"{self.folder} holds a {model_type!r} model, not {self.title}.")
        self.config: Config = self.config_class.from_dict(saved)

    def fetch(self, *patterns: str) -> None:
        """Make sure that the settings, and the files that match these patterns, are in `folder`."""
        self.folder = find_checkpoint(self.name, self.argument, *patterns)

    def is_quantized(self) -> bool:
        if getattr(self.config, "quantization_config", None) or self._find_file("hf_quant_config.json"):
            return True
        return bool(find_scales(tensor_names(self._find_file)))

    def check_memory(self) -> None:
        working_memory = _footprint(self.empty_model()) * WORKING_MEMORY
        needed = self._weight_bytes() + working_memory
        place, free = free_memory()
        if needed > free:
            raise MemoryError(
                f"{self.name} cannot fit in memory: it needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of "
                f"{place} is free.\n{self.advice_if_too_large}"
            )

    def load_processor(self) -> Processor:
        return cast(Processor, AutoProcessor.from_pretrained(self.folder, trust_remote_code=False))

    def load_model(self, dtype: str | None = None) -> Model:
        self.fetch("*.safetensors")
        logger.info("Loading %s", self.folder)
        # One GPU, unless the model needs more: layers on several run one after another, which gains nothing.
        device_map = "sequential" if torch.cuda.is_available() else None
        return self.model_class.from_pretrained(
            self.folder, config=self.config, device_map=device_map, dtype=dtype or "auto"
        )

    def empty_model(self) -> Model:
        """With the tensors' shapes and dtypes, and no memory for their values."""
        with torch.device("meta"):
            return model_from_config(self.model_class, self.config)

    def _weight_bytes(self) -> int:
        """What the weights take in memory. Their files may not be here yet."""
        return _footprint(self.empty_model())

    def _find_file(self, name: str) -> Path | None:
        path = self.folder / name
        return path if path.exists() else None


class NanoCheckpoint(Checkpoint[NemotronH_Nano_VL_V2_Config, NemotronH_Nano_VL_V2, NemotronNanoVLV2Processor]):
    title = "Nemotron Nano 2 VL"
    advice_if_too_large = (
        "Use a machine with more, or try the toy model with --model demo. From Python, "
        "from_pretrained(..., device_map='auto', offload_folder=FOLDER) runs it slowly from disk."
    )
    config_class = NemotronH_Nano_VL_V2_Config
    model_class = NemotronH_Nano_VL_V2

    def load_vision(self) -> NemotronH_Nano_VL_V2:
        """A model with only its vision encoder and projector, which are 6% of the 12B model's weights."""
        files = self._vision_files()
        self.fetch(*files)
        logger.info("Loading %s", self.folder)
        tensors: dict[str, torch.Tensor] = {}
        for file in files:
            tensors |= _read_vision_tensors(self.folder / file)
        model = self.empty_model()
        model.eval()  # type: ignore[no-untyped-call]
        result = model.load_state_dict(tensors, strict=False, assign=True)
        for name in result.missing_keys:
            if name.startswith(VISION_PREFIXES):
                raise ValueError(f"The checkpoint {self.name} is missing {name}. Its download may be incomplete.")
        return model

    def _vision_files(self) -> list[str]:
        index = self._find_file(WEIGHTS_INDEX)
        if index is None:
            return [WEIGHTS_FILE]
        weight_map = json.loads(index.read_text())["weight_map"]
        return sorted({file for name, file in weight_map.items() if name.startswith(VISION_PREFIXES)})

    def _weight_bytes(self) -> int:
        """Packed weights stay packed in memory."""
        model = self.empty_model()
        quantization_config = getattr(self.config, "quantization_config", None)
        if is_another_library(quantization_config):
            stored = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
            return stored or _footprint(model)
        settings = read_settings(self._find_file("hf_quant_config.json"))
        algorithm = declared_algorithm(quantization_config, settings)
        names = tensor_names(self._find_file)
        if algorithm and not names:  # the published exports pack every projection of the language layers
            scale = "weight_scale_2" if algorithm == "NVFP4" else "weight_scale"
            names = [f"{name}.{scale}" for name, _ in model.named_modules() if name.endswith("_proj")]
        make_room(model, find_scales(names))
        return _footprint(model)


class ParseCheckpoint(Checkpoint[NemotronParseConfig, RadioMBartPrefixForCausalLM, NemotronParseProcessor]):
    title = "Nemotron 3.5 Parse"
    config_class = NemotronParseConfig
    model_class = RadioMBartPrefixForCausalLM

    def load_model(self, dtype: str | None = None) -> RadioMBartPrefixForCausalLM:
        """By default as stored, in float32, on a CPU; and on a GPU as the config says, which is bfloat16."""
        if dtype is None and not torch.cuda.is_available():
            dtype = "float32"
        return super().load_model(dtype)

    def _weight_bytes(self) -> int:
        return _footprint(self.empty_model().float())  # type: ignore[no-untyped-call]


AnyCheckpoint = NanoCheckpoint | ParseCheckpoint


def open_checkpoint(name: str, argument: str = MODEL_ARGUMENT) -> AnyCheckpoint:
    """Of the kind that its config.json names."""
    saved = read_config(find_checkpoint(name, argument))
    if saved.get("model_type") == NemotronParseConfig.model_type:
        return ParseCheckpoint(name, argument)
    return NanoCheckpoint(name, argument)


def _footprint(model: PreTrainedModel) -> int:
    """The bytes of its parameters and buffers."""
    return int(model.get_memory_footprint())


def _read_vision_tensors(path: Path) -> dict[str, torch.Tensor]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with safe_open(path, "pt", device) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if name.startswith(VISION_PREFIXES)}
