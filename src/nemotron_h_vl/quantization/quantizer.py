"""The quantizer through which transformers loads a ModelOpt export."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nemotron_h_vl.quantization.headers import read_headers
from nemotron_h_vl.quantization.modelopt import Settings, find_scales, freeze, make_room, match_layout


class ModelOptConfig(QuantizationConfigMixin):
    """The two descriptions that an export may come with, kept only to be saved again."""

    def __init__(self, quant_method: str, in_config: Settings | None, beside: Settings | None) -> None:
        self.quant_method = quant_method  # type: ignore[assignment]
        self.in_config = in_config  # `quantization_config` of config.json
        self.beside = beside  # hf_quant_config.json


class ModelOptQuantizer(HfQuantizer):
    """Gives the empty model its packed layers, and leaves once they are loaded.

    transformers refuses to cast a model that it knows as quantised, or to train it without adapters, and ignores the
    `state_dict` that its `save_pretrained` is given. The packed layers need none of that, so the two methods that
    would mark the model are replaced whole.
    """

    quantization_config: ModelOptConfig

    def preprocess_model(
        self, model: PreTrainedModel, dtype: object = None, checkpoint_files: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        """This comes before `device_map="auto"` weighs the model, which therefore counts the packed size."""
        headers = read_headers(checkpoint_files or ())
        make_room(model, find_scales(headers))
        match_layout(model, headers)

    def postprocess_model(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        freeze(model)
        del model.hf_quantizer
        del model.config.quantization_config
        if self.quantization_config.in_config:
            model.config.quantization_config = self.quantization_config.in_config
        model._modelopt_settings = self.quantization_config.beside  # type: ignore[assignment]
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


# The registry is shared by every model in the process, and by every copy of this module that remote code brings. So
# each copy takes a name of its own, and "modelopt" stays free for other libraries. The name is never saved.
METHOD = f"nemotron_h_vl_modelopt_{id(ModelOptQuantizer):x}"
register_quantization_config(METHOD)(ModelOptConfig)
register_quantizer(METHOD)(ModelOptQuantizer)


def request_quantizer(in_config: Settings | None, beside: Settings | None) -> dict[str, Any]:
    """The `quantization_config` of a config that transformers loads with this quantizer."""
    return ModelOptConfig(METHOD, in_config, beside).to_dict()
