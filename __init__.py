"""NVIDIA's Nemotron Nano 2 VL for Hugging Face transformers.

Names are imported on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config as NemotronH_Nano_VL_V2_Config
    from .conversation import Conversation as Conversation
    from .finetuning import LORA_TARGETS as LORA_TARGETS
    from .finetuning import ChatCollator as ChatCollator
    from .hybrid_cache import NemotronHCache as NemotronHCache
    from .image_processing import NemotronNanoVLV2ImageProcessor as NemotronNanoVLV2ImageProcessor
    from .modeling_nemotron_h_vl import NemotronH_Nano_VL_V2 as NemotronH_Nano_VL_V2
    from .processing_nemotron_h_vl import NemotronNanoVLV2Processor as NemotronNanoVLV2Processor
    from .registration import register as register
    from .replies import Reply as Reply

_MODULE_OF = {
    "ChatCollator": "finetuning",
    "Conversation": "conversation",
    "LORA_TARGETS": "finetuning",
    "NemotronHCache": "hybrid_cache",
    "NemotronH_Nano_VL_V2": "modeling_nemotron_h_vl",
    "NemotronH_Nano_VL_V2_Config": "configuration_nemotron_h_vl",
    "NemotronNanoVLV2ImageProcessor": "image_processing",
    "NemotronNanoVLV2Processor": "processing_nemotron_h_vl",
    "Reply": "replies",
    "register": "registration",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in ("demo", "video_io"):
        return import_module(f".{name}", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)
