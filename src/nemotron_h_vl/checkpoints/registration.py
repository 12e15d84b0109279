"""Make the Auto classes choose this package over the code that a checkpoint names."""

from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.video_processing_utils import BaseVideoProcessor

from nemotron_h_vl.hf.private import unregister
from nemotron_h_vl.media.limits import check_switch
from nemotron_h_vl.multimodal.configuration_multimodal import MODEL_AUTO_CLASSES
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.image_processing import NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.nano.modeling_nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor
from nemotron_h_vl.omni.configuration_nemotron_omni import (
    NemotronH_Nano_Omni_Reasoning_V3_Config,
    NemotronH_Omni_Reasoning_V3_Config,
)
from nemotron_h_vl.omni.image_processing_nemotron_omni import (
    NemotronH_Nano_Omni_Reasoning_V3ImageProcessor,
    NemotronH_Omni_Reasoning_V3ImageProcessor,
)
from nemotron_h_vl.omni.modeling_nemotron_omni import NemotronH_Nano_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3
from nemotron_h_vl.omni.processing_nemotron_omni import NemotronH_Nano_Omni_Reasoning_V3Processor
from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseConfig
from nemotron_h_vl.parse.image_processing_nemotron_parse import NemotronParseImageProcessor
from nemotron_h_vl.parse.modeling_nemotron_parse import RadioMBartPrefixForCausalLM
from nemotron_h_vl.parse.processing_nemotron_parse import NemotronParseProcessor
from nemotron_h_vl.radio.configuration_radio import RADIOConfig
from nemotron_h_vl.radio.modeling_radio import RADIOModel


class NoVideoProcessor(BaseVideoProcessor):
    """`pipeline` looks for a video processor, and unless one is registered it runs the checkpoint's code to find it."""

    def __init__(self, **settings: Any) -> None:
        raise NotImplementedError("nemotron-h-vl has no separate video processor. Use AutoProcessor.")


def register(*, parse: bool = True, super_vl: bool = False) -> None:
    """Load Nano 2 VL, Nano Omni and Parse checkpoints with this package from now on, and run none of their code.

    Parse's earlier releases share its `model_type`. `parse=False` leaves them, and 3.5, to their own code.
    `super_vl=True` adds Super VL, and so replaces transformers' own classes for `nemotron_h_omni` in this process.
    """
    _register(
        NemotronH_Nano_VL_V2_Config, NemotronH_Nano_VL_V2, NemotronNanoVLV2ImageProcessor, NemotronNanoVLV2Processor
    )
    _register(
        NemotronH_Nano_Omni_Reasoning_V3_Config,
        NemotronH_Nano_Omni_Reasoning_V3,
        NemotronH_Nano_Omni_Reasoning_V3ImageProcessor,
        NemotronH_Nano_Omni_Reasoning_V3Processor,
    )
    if check_switch("super_vl", super_vl):
        _register(
            NemotronH_Omni_Reasoning_V3_Config,
            NemotronH_Omni_Reasoning_V3,
            NemotronH_Omni_Reasoning_V3ImageProcessor,
            NemotronH_Nano_Omni_Reasoning_V3Processor,
        )
    transformers.AutoConfig.register(RADIOConfig.model_type, RADIOConfig, exist_ok=True)
    transformers.AutoModel.register(RADIOConfig, RADIOModel, exist_ok=True)
    if check_switch("parse", parse):
        _register(NemotronParseConfig, RadioMBartPrefixForCausalLM, NemotronParseImageProcessor, NemotronParseProcessor)
    else:
        unregister(NemotronParseConfig, MODEL_AUTO_CLASSES)


def _register(config: type[PreTrainedConfig], model: type, image_processor: type, processor: type) -> None:
    transformers.AutoConfig.register(config.model_type, config, exist_ok=True)
    for name in MODEL_AUTO_CLASSES:
        getattr(transformers, name).register(config, model, exist_ok=True)
    backends: dict[str, type] = dict.fromkeys(("pil", "torchvision"), image_processor)
    transformers.AutoImageProcessor.register(config, image_processor_classes=backends, exist_ok=True)
    transformers.AutoProcessor.register(config, processor, exist_ok=True)
    transformers.AutoVideoProcessor.register(config, NoVideoProcessor, exist_ok=True)
