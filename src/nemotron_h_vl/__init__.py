"""NVIDIA's Nemotron Nano 2 VL, its successors and Nemotron 3.5 Parse for Hugging Face transformers.

Names are imported on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemotron_h_vl.chat.conversation import Conversation as Conversation
    from nemotron_h_vl.chat.replies import Reply as Reply
    from nemotron_h_vl.chat.streaming import Delta as Delta
    from nemotron_h_vl.checkpoints.registration import register as register
    from nemotron_h_vl.hybrid.cache import NemotronHCache as NemotronHCache
    from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig as NemotronHConfig
    from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM as NemotronHForCausalLM
    from nemotron_h_vl.nano.configuration_nemotron_h_vl import (
        NemotronH_Nano_VL_V2_Config as NemotronH_Nano_VL_V2_Config,
    )
    from nemotron_h_vl.nano.image_processing import NemotronNanoVLV2ImageProcessor as NemotronNanoVLV2ImageProcessor
    from nemotron_h_vl.nano.modeling_nemotron_h_vl import NemotronH_Nano_VL_V2 as NemotronH_Nano_VL_V2
    from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor as NemotronNanoVLV2Processor
    from nemotron_h_vl.omni.configuration_nemotron_omni import (
        NemotronH_Nano_Omni_Reasoning_V3_Config as NemotronH_Nano_Omni_Reasoning_V3_Config,
    )
    from nemotron_h_vl.omni.configuration_nemotron_omni import (
        NemotronH_Omni_Reasoning_V3_Config as NemotronH_Omni_Reasoning_V3_Config,
    )
    from nemotron_h_vl.omni.image_processing_nemotron_omni import (
        NemotronH_Nano_Omni_Reasoning_V3ImageProcessor as NemotronH_Nano_Omni_Reasoning_V3ImageProcessor,
    )
    from nemotron_h_vl.omni.modeling_nemotron_omni import (
        NemotronH_Nano_Omni_Reasoning_V3 as NemotronH_Nano_Omni_Reasoning_V3,
    )
    from nemotron_h_vl.omni.modeling_nemotron_omni import NemotronH_Omni_Reasoning_V3 as NemotronH_Omni_Reasoning_V3
    from nemotron_h_vl.omni.processing_nemotron_omni import (
        NemotronH_Nano_Omni_Reasoning_V3Processor as NemotronH_Nano_Omni_Reasoning_V3Processor,
    )
    from nemotron_h_vl.parse.configuration_nemotron_parse import NemotronParseConfig as NemotronParseConfig
    from nemotron_h_vl.parse.image_processing_nemotron_parse import (
        NemotronParseImageProcessor as NemotronParseImageProcessor,
    )
    from nemotron_h_vl.parse.modeling_nemotron_parse import (
        NemotronParseForConditionalGeneration as NemotronParseForConditionalGeneration,
    )
    from nemotron_h_vl.parse.modeling_nemotron_parse import RadioMBartPrefixForCausalLM as RadioMBartPrefixForCausalLM
    from nemotron_h_vl.parse.processing_nemotron_parse import NemotronParseProcessor as NemotronParseProcessor
    from nemotron_h_vl.training.collator import LORA_TARGETS as LORA_TARGETS
    from nemotron_h_vl.training.collator import ChatCollator as ChatCollator

_MODULE_OF = {
    "ChatCollator": "training.collator",
    "Conversation": "chat.conversation",
    "Delta": "chat.streaming",
    "LORA_TARGETS": "training.collator",
    "NemotronHCache": "hybrid.cache",
    "NemotronHConfig": "hybrid.configuration_nemotron_h",
    "NemotronHForCausalLM": "hybrid.modeling_nemotron_h",
    "NemotronH_Nano_Omni_Reasoning_V3": "omni.modeling_nemotron_omni",
    "NemotronH_Nano_Omni_Reasoning_V3ImageProcessor": "omni.image_processing_nemotron_omni",
    "NemotronH_Nano_Omni_Reasoning_V3Processor": "omni.processing_nemotron_omni",
    "NemotronH_Nano_Omni_Reasoning_V3_Config": "omni.configuration_nemotron_omni",
    "NemotronH_Nano_VL_V2": "nano.modeling_nemotron_h_vl",
    "NemotronH_Nano_VL_V2_Config": "nano.configuration_nemotron_h_vl",
    "NemotronH_Omni_Reasoning_V3": "omni.modeling_nemotron_omni",
    "NemotronH_Omni_Reasoning_V3_Config": "omni.configuration_nemotron_omni",
    "NemotronNanoVLV2ImageProcessor": "nano.image_processing",
    "NemotronNanoVLV2Processor": "nano.processing_nemotron_h_vl",
    "NemotronParseConfig": "parse.configuration_nemotron_parse",
    "NemotronParseForConditionalGeneration": "parse.modeling_nemotron_parse",
    "NemotronParseImageProcessor": "parse.image_processing_nemotron_parse",
    "NemotronParseProcessor": "parse.processing_nemotron_parse",
    "RadioMBartPrefixForCausalLM": "parse.modeling_nemotron_parse",
    "Reply": "chat.replies",
    "register": "checkpoints.registration",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in ("demo", "documents", "video_io"):
        return import_module(f".{name}", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_MODULE_OF[name]}", __name__)
    return getattr(module, name)
