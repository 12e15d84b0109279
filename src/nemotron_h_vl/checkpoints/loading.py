"""Open a checkpoint, and say what stands in the way before downloading or loading its weights."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin
from transformers.utils.logging import set_tqdm_hook

from nemotron_h_vl.checkpoints.checks import blaming, check_config, check_processor, check_tensors
from nemotron_h_vl.checkpoints.choice import nano_footprints
from nemotron_h_vl.checkpoints.exhaustion import NotEnoughMemoryError, is_out_of_memory
from nemotron_h_vl.checkpoints.files import load_processor, map_tensors, read_config
from nemotron_h_vl.checkpoints.finding import Source
from nemotron_h_vl.checkpoints.memory import (
    Footprint,
    best_device,
    check_device,
    footprint,
    free_memory,
    gigabytes,
)
from nemotron_h_vl.checkpoints.packing import projections
from nemotron_h_vl.checkpoints.published import NANO, PACKED_NANO
from nemotron_h_vl.checkpoints.registration import register
from nemotron_h_vl.hf.private import model_from_config
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.modeling_nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor
from nemotron_h_vl.omni.configuration_nemotron_omni import (
    NemotronH_Nano_Omni_Reasoning_V3_Config,
    NemotronH_Omni_Reasoning_V3_Config,
)
from nemotron_h_vl.omni.modeling_nemotron_omni import NemotronH_Nano_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3
from nemotron_h_vl.omni.processing_nemotron_omni import NemotronH_Nano_Omni_Reasoning_V3Processor
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseConfig
from nemotron_h_vl.parse.modeling_nemotron_parse import RadioMBartPrefixForCausalLM
from nemotron_h_vl.parse.processing_nemotron_parse import NemotronParseProcessor
from nemotron_h_vl.quantization.headers import read_headers, tensor_names
from nemotron_h_vl.quantization.modelopt import (
    MIXED,
    SETTINGS_FILE,
    declared_algorithm,
    declared_layers,
    is_another_library,
    read_settings,
)

logger = logging.getLogger(__name__)

VISION_PREFIXES = ("vision_model.", "mlp1.")
# A quick load shows no bar, and a slow one leaves none behind.
LOADING_BAR = {"delay": 2.0, "leave": False, "bar_format": "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"}

Config = TypeVar("Config", bound=PreTrainedConfig)
Model = TypeVar("Model", bound=PreTrainedModel)
Processor = TypeVar("Processor", bound=ProcessorMixin)


class Checkpoint(Generic[Config, Model, Processor]):
    """A folder, a repo id or "demo". Opening it fetches the settings; the weights are fetched once they are needed.

    `device` and `dtype`, and any change to `config`, apply to the model that is then loaded.
    """

    title: ClassVar[str]
    config_class: type[Config]
    model_class: type[Model]

    def __init__(
        self, name: str | Source, revision: str | None = None, device: str | None = None, dtype: str | None = None
    ) -> None:
        register()
        if device is not None:
            check_device(device)
        self._given_device = device
        self._given_dtype = dtype
        self.source = name if isinstance(name, Source) else Source(name, revision)
        self.name = self.source.name
        self.folder = self.source.folder

        saved = read_config(self.source)
        model_type = saved.get("model_type")
        if model_type != self.config_class.model_type:
            raise ValueError(f"{self.folder} holds a {model_type!r} model, not {self.title}.")
        with blaming(str(self.folder / "config.json")):
            check_config(self.config_class, saved)
            self.config: Config = self.config_class.from_dict(saved)
            self._shapes = self.empty_model()

    @cached_property
    def device(self) -> str:
        """The one that was given, or else the best that can run this checkpoint."""
        device = self._given_device or best_device()
        if device != "mps":
            return device
        if self.is_quantized():
            obstacle = "it is quantised, and Apple's GPU has no 8-bit floats"
        elif self._given_device is None and self.footprint(device).total > free_memory(device).size:
            obstacle = "it does not fit on Apple's GPU"
        else:
            return device
        if self._given_device:
            raise ValueError(f"{self.name} cannot run with device='mps': {obstacle}. Pass device='cpu'.")
        logger.info("%s will run on the CPU: %s", self.name, obstacle)
        return "cpu"

    def is_quantized(self) -> bool:
        is_declared = getattr(self.config, "quantization_config", None) or self.source.find(SETTINGS_FILE)
        return bool(is_declared or self._packed_layers())

    def footprint(self, device: str) -> Footprint:
        """The weights' files may not be here yet."""
        sizes = footprint(self._shapes, self._dtype_on(device) or self._own_dtype(), self._packed_layers())
        if not is_another_library(getattr(self.config, "quantization_config", None)):
            return sizes
        stored = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
        return sizes._replace(weights=stored or sizes.weights)

    def packed_footprint(self, algorithm: str) -> Footprint:
        """What it would be in that format."""
        return footprint(self._shapes, self._own_dtype(), dict.fromkeys(projections(self._shapes), algorithm))

    def check_memory(self) -> None:
        needed = self.footprint(self.device).total
        free = free_memory(self.device)
        if needed <= free.size:
            return
        ways_out = self._smaller_checkpoints(free.size)
        if self.device != "cpu" and self.footprint("cpu").total <= free_memory("cpu").size:
            ways_out.append("With device='cpu' it would fit, and run slowly.")
        advice = "\n".join(ways_out) or "Close other programs, or use a machine with more."
        raise NotEnoughMemoryError(
            f"{self.name} cannot fit in memory: it needs about {gigabytes(needed)}, and {free}.\n{advice}"
        )

    @contextmanager
    def explaining_memory(self, advice: str = "Close other programs.") -> Iterator[None]:
        """Whichever way the memory runs out in the block, it raises a `MemoryError` that names the ways out."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            is_gpu = self.device != "cpu" and isinstance(error, RuntimeError) and "CPUAllocator" not in str(error)
            lines = [f"The {'GPU' if is_gpu else 'machine'} ran out of memory. {advice}"]
            lines += self._smaller_checkpoints(self.footprint(self.device).weights)
            raise NotEnoughMemoryError("\n".join(lines)) from error

    def load_processor(self) -> Processor:
        return cast(Processor, load_processor(self.folder))

    def fetch_weights(self) -> list[Path]:
        """Their files, once their headers are seen to fit the config."""
        files = self.source.fetch_weights()
        check_tensors(self.empty_model(), read_headers(files))
        return files

    def load_model(self) -> Model:
        if not any(self.folder.glob("pytorch_model*.bin")):  # these have no headers to check
            self.fetch_weights()
        logger.info("Loading %s", self.folder)
        # One GPU, unless the model needs more: layers on several run one after another, which gains nothing.
        device_map = {"cuda": "sequential", "cpu": None}.get(self.device, self.device)
        dtype = self._dtype_on(self.device) or "auto"
        with self.explaining_memory(), _passing_bars():
            model: Model = self.model_class.from_pretrained(
                self.folder, config=self.config, device_map=device_map, dtype=dtype
            )
        return model

    def empty_model(self) -> Model:
        """With the tensors' shapes, and no memory for their values."""
        with torch.device("meta"):
            model = model_from_config(self.model_class, self.config)
        model.name_or_path = self.name
        return model

    def _own_dtype(self) -> torch.dtype:
        return cast(torch.dtype, self.config.dtype or torch.float32)

    def _dtype_on(self, device: str) -> torch.dtype | None:
        """None leaves it to the checkpoint."""
        return getattr(torch, self._given_dtype) if self._given_dtype else None

    def _packed_layers(self) -> dict[str, str]:
        """The algorithm of each layer that ModelOpt has packed."""
        in_config = getattr(self.config, "quantization_config", None)
        if is_another_library(in_config):
            return {}
        beside = read_settings(self.source.find(SETTINGS_FILE))
        algorithm = declared_algorithm(in_config, beside)
        names = set(tensor_names(self.source.find))
        if algorithm == MIXED and not names:
            return declared_layers(in_config, beside)
        if algorithm and not names:
            return dict.fromkeys(projections(self._shapes), algorithm)
        scales = [name for name in names if name.endswith(".weight_scale")]
        return {name.rpartition(".")[0]: "NVFP4" if f"{name}_2" in names else "FP8" for name in scales}

    def _smaller_checkpoints(self, room: int) -> list[str]:
        """A sentence for each one that would fit in so many bytes."""
        return []


class NanoCheckpoint(Checkpoint[NemotronH_Nano_VL_V2_Config, NemotronH_Nano_VL_V2, NemotronNanoVLV2Processor]):
    title = "Nemotron Nano 2 VL"
    config_class = NemotronH_Nano_VL_V2_Config
    model_class = NemotronH_Nano_VL_V2
    processor_class = NemotronNanoVLV2Processor

    def load_processor(self) -> NemotronNanoVLV2Processor:
        processor = super().load_processor()
        check_processor(processor, self.config, self.name)
        return processor

    def load_vision(self) -> NemotronH_Nano_VL_V2:
        """A model with only its vision encoder and projector, which are 6% of the 12B model's weights."""
        files = self.source.fetch_weights(VISION_PREFIXES)
        logger.info("Loading %s", self.folder)
        model = self.empty_model()
        del model.language_model
        headers = {name: header for name, header in read_headers(files).items() if name.startswith(VISION_PREFIXES)}
        check_tensors(model, headers)
        model.load_state_dict(map_tensors(files), strict=False, assign=True)
        return model.to(self.device).eval()  # type: ignore[no-any-return]

    def _smaller_checkpoints(self, room: int) -> list[str]:
        published = nano_footprints(torch.bfloat16)
        on_cpu = " on the CPU" if self.device == "mps" else ""
        sentences = []
        for algorithm, repo_id in PACKED_NANO.items():
            needed = published[algorithm].total
            if needed <= room:
                sentences.append(f"{repo_id} would fit{on_cpu}: it needs about {gigabytes(needed)}.")
        if self.name == NANO or self.is_quantized():
            return sentences
        for algorithm in PACKED_NANO:
            needed = self.packed_footprint(algorithm).total
            if needed <= room:
                sentences.append(
                    f"An export of {self.name} with quantize={algorithm.lower()!r} would fit{on_cpu}: it needs about "
                    f"{gigabytes(needed)}."
                )
        return sentences


class OmniCheckpoint(
    Checkpoint[
        NemotronH_Nano_Omni_Reasoning_V3_Config,
        NemotronH_Nano_Omni_Reasoning_V3,
        NemotronH_Nano_Omni_Reasoning_V3Processor,
    ]
):
    title = "Nemotron 3 Nano Omni"
    config_class = NemotronH_Nano_Omni_Reasoning_V3_Config
    model_class = NemotronH_Nano_Omni_Reasoning_V3
    processor_class = NemotronH_Nano_Omni_Reasoning_V3Processor

    def load_processor(self) -> NemotronH_Nano_Omni_Reasoning_V3Processor:
        """By its class: Super VL's files may name transformers' own, which `AutoProcessor` would then prefer."""
        register(super_vl=self.config_class is NemotronH_Omni_Reasoning_V3_Config)
        loaded = load_processor(self.folder, self.processor_class)
        processor = cast(NemotronH_Nano_Omni_Reasoning_V3Processor, loaded)
        check_processor(processor, self.config, self.name)
        return processor


class SuperVLCheckpoint(OmniCheckpoint):
    title = "Nemotron 3.5 Super VL"
    config_class = NemotronH_Omni_Reasoning_V3_Config
    model_class = NemotronH_Omni_Reasoning_V3


class ParseCheckpoint(Checkpoint[NemotronParseConfig, RadioMBartPrefixForCausalLM, NemotronParseProcessor]):
    title = "Nemotron 3.5 Parse"
    config_class = NemotronParseConfig
    model_class = RadioMBartPrefixForCausalLM

    def _dtype_on(self, device: str) -> torch.dtype | None:
        """By default as stored, in float32, on a CPU; and on a GPU as the config says, which is bfloat16."""
        return super()._dtype_on(device) or (torch.float32 if device == "cpu" else None)


ChatCheckpoint = NanoCheckpoint | OmniCheckpoint
AnyCheckpoint = ChatCheckpoint | ParseCheckpoint


@contextmanager
def _passing_bars() -> Iterator[None]:
    def make_bar(factory: Callable[..., object], args: tuple[Any, ...], options: dict[str, Any]) -> object:
        return factory(*args, **options | LOADING_BAR)

    earlier = set_tqdm_hook(make_bar)
    try:
        yield
    finally:
        set_tqdm_hook(earlier)


def open_checkpoint(name: str, revision: str | None = None) -> AnyCheckpoint:
    """Of the kind that its config.json names."""
    source = Source(name, revision)
    is_parse = read_config(source).get("model_type") == NemotronParseConfig.model_type
    return ParseCheckpoint(source) if is_parse else open_chat_checkpoint(source)


def open_chat_checkpoint(
    name: str | Source, revision: str | None = None, device: str | None = None, dtype: str | None = None
) -> ChatCheckpoint:
    """Nano 2 VL or one of its successors."""
    source = name if isinstance(name, Source) else Source(name, revision)
    model_type = read_config(source).get("model_type")
    for successor in (OmniCheckpoint, SuperVLCheckpoint):
        if model_type == successor.config_class.model_type:
            return successor(source, device=device, dtype=dtype)
    return NanoCheckpoint(source, device=device, dtype=dtype)
