"""A model and a processor that were loaded with `trust_remote_code` run the code of the release that saved them."""

import copy

from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.nano.image_processing import NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor


def up_to_date(processor: MultimodalProcessor) -> MultimodalProcessor:
    """The first release's processor takes no decoded media, so one of ours with its settings stands in for it."""
    if hasattr(processor, "reader_class"):
        return processor
    image_processor = NemotronNanoVLV2ImageProcessor(**processor.image_processor.to_dict())
    stand_in = NemotronNanoVLV2Processor(image_processor, copy.copy(processor.tokenizer))
    stand_in.chat_template = processor.chat_template
    return stand_in


def giving_cache_away(model: MultimodalModel) -> dict[str, bool]:
    """The options of `generate` for that, which the first release's model lacks."""
    return {"_discard_cache": True} if hasattr(model, "release_cuda_graph") else {}
