"""NVIDIA's Nemotron Nano 2 VL and Nemotron 3.5 Parse for Hugging Face transformers.

Names are imported on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config as NemotronH_Nano_VL_V2_Config
    from .configuration_nemotron_parse import NemotronParseConfig as NemotronParseConfig
    from .conversation import Conversation as Conversation
    from .finetuning import LORA_TARGETS as LORA_TARGETS
    from .finetuning import ChatCollator as ChatCollator
    from .hybrid_cache import NemotronHCache as NemotronHCache
    from .image_processing import NemotronNanoVLV2ImageProcessor as NemotronNanoVLV2ImageProcessor
    from .image_processing_nemotron_parse import NemotronParseImageProcessor as NemotronParseImageProcessor
    from .modeling_nemotron_h_vl import NemotronH_Nano_VL_V2 as NemotronH_Nano_VL_V2
    from .modeling_nemotron_parse import NemotronParseForConditionalGeneration as NemotronParseForConditionalGeneration
    from .modeling_nemotron_parse import RadioMBartPrefixForCausalLM as RadioMBartPrefixForCausalLM
    from .processing_nemotron_h_vl import NemotronNanoVLV2Processor as NemotronNanoVLV2Processor
    from .processing_nemotron_parse import NemotronParseProcessor as NemotronParseProcessor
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
    "NemotronParseConfig": "configuration_nemotron_parse",
    "NemotronParseForConditionalGeneration": "modeling_nemotron_parse",
    "NemotronParseImageProcessor": "image_processing_nemotron_parse",
    "NemotronParseProcessor": "processing_nemotron_parse",
    "RadioMBartPrefixForCausalLM": "modeling_nemotron_parse",
    "Reply": "replies",
    "register": "registration",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in ("demo", "documents", "video_io"):
        return import_module(f".{name}", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)
