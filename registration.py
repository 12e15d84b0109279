"""Make the Auto classes choose this package over the code that a checkpoint names."""

from typing import Any

import transformers
from transformers.video_processing_utils import BaseVideoProcessor

from .configuration_nemotron_h_vl import MODEL_AUTO_CLASSES, NemotronH_Nano_VL_V2_Config
from .configuration_radio import RADIOConfig
from .image_processing import NemotronNanoVLV2ImageProcessor
from .modeling_nemotron_h_vl import NemotronH_Nano_VL_V2
from .modeling_radio import RADIOModel
from .processing_nemotron_h_vl import NemotronNanoVLV2Processor


class NoVideoProcessor(BaseVideoProcessor):
    """`pipeline` looks for a video processor, and unless one is registered it runs the checkpoint's code to find it."""

    def __init__(self, **settings: Any) -> None:
        raise NotImplementedError("nemotron-h-vl has no separate video processor. Use AutoProcessor.")


def register() -> None:
    """Load Nemotron Nano 2 VL checkpoints with this package from now on, and run none of their code."""
    config = NemotronH_Nano_VL_V2_Config
    transformers.AutoConfig.register(config.model_type, config, exist_ok=True)
    for name in MODEL_AUTO_CLASSES:
        getattr(transformers, name).register(config, NemotronH_Nano_VL_V2, exist_ok=True)
    backends: dict[str, type] = dict.fromkeys(("pil", "torchvision"), NemotronNanoVLV2ImageProcessor)
    transformers.AutoImageProcessor.register(config, image_processor_classes=backends, exist_ok=True)
    transformers.AutoProcessor.register(config, NemotronNanoVLV2Processor, exist_ok=True)
    transformers.AutoVideoProcessor.register(config, NoVideoProcessor, exist_ok=True)
    transformers.AutoConfig.register(RADIOConfig.model_type, RADIOConfig, exist_ok=True)
    transformers.AutoModel.register(RADIOConfig, RADIOModel, exist_ok=True)
