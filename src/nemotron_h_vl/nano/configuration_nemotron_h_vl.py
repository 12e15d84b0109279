"""Configuration of Nemotron Nano 2 VL: a C-RADIO vision encoder, a projector and a NemotronH language model."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.multimodal.configuration_multimodal import MODEL_AUTO_CLASSES, MultimodalConfig
from nemotron_h_vl.nano.tiling import tokens_per_tile
from nemotron_h_vl.radio.configuration_radio import RADIOConfig

AUTO_MAP = {
    "AutoConfig": "configuration_nemotron_h_vl.NemotronH_Nano_VL_V2_Config",
    **dict.fromkeys(MODEL_AUTO_CLASSES, "modeling_nemotron_h_vl.NemotronH_Nano_VL_V2"),
}
PUBLISHED_CLASSES = ("configuration.NemotronH_Nano_VL_V2_Config", "modeling.NemotronH_Nano_VL_V2")


class NemotronH_Nano_VL_V2_Config(MultimodalConfig):
    """The keys are the published ones and the defaults are the 12B model's. Unknown keys are kept.

    `llm_config` and `vision_config` may be given as dicts. `text_config` is another name for `llm_config`.

    Switching `for_vllm` sets `vision_config.align_corners` and `video_pruning_rate` to vLLM's or the published values.
    """

    model_type = "NemotronH_Nano_VL_V2"
    sub_configs: ClassVar[dict[str, Any]] = {"llm_config": NemotronHConfig, "vision_config": RADIOConfig}
    attribute_map: ClassVar[dict[str, str]] = {
        "text_config": "llm_config",
        "image_token_id": "img_context_token_id",
        "video_token_id": "video_context_token_id",
    }
    own_auto_map = AUTO_MAP

    force_image_size: int = 512
    img_context_token_id: int = 131072
    video_context_token_id: int = 131081
    eos_token_id: int | list[int] | None = 12

    def __post_init__(self, **kwargs: Any) -> None:
        llm: NemotronHConfig | dict[str, Any] = kwargs.pop("text_config", None) or self.llm_config or {}
        vision: RADIOConfig | dict[str, Any] = self.vision_config or {"patch_size": self.patch_size}
        _refuse_omni(kwargs, _as_dict(llm), _as_dict(vision))
        if isinstance(llm, dict):
            llm = NemotronHConfig(**llm)
        if isinstance(vision, dict):
            options: dict[str, Any] = {"align_corners": not self.for_vllm, **vision}
            vision = RADIOConfig(**options)
        self.llm_config = llm
        self.vision_config = vision
        super().__post_init__(**kwargs)

    def shared_with(self, processor: Any) -> dict[str, tuple[Any, Any]]:
        images = processor.image_processor
        tokens = tokens_per_tile(self.force_image_size, self.patch_size, self.downsample_ratio)
        return {
            "the id of <video> (video_context_token_id)": (self.video_context_token_id, processor.video_token_id),
            "the size of a tile (force_image_size)": (self.force_image_size, images.image_size),
            "the number of tokens in a tile (from patch_size and downsample_ratio)": (tokens, images.num_image_token),
        }

    def image_settings_in_vllm(self) -> dict[str, Any]:
        tiling = {"image_size": self.force_image_size, "use_thumbnail": self.use_thumbnail}
        return tiling | super().image_settings_in_vllm()

    def _is_published_code(self, reference: str) -> bool:
        return reference.endswith(PUBLISHED_CLASSES)

    def _switch_to_vllm(self, is_on: bool) -> None:
        super()._switch_to_vllm(is_on)
        self.vision_config.align_corners = not is_on

    def _check(self) -> None:
        tokens_per_tile(self.force_image_size, self.patch_size, self.downsample_ratio)
        super()._check()


def _as_dict(part: PreTrainedConfig | dict[str, Any]) -> dict[str, Any]:
    return part if isinstance(part, dict) else vars(part)


def _refuse_omni(top: dict[str, Any], llm: dict[str, Any], vision: dict[str, Any]) -> None:
    """Early exports of the Omni models carry this model's architecture name."""
    signs = {
        "sound_config": top.get("sound_config") is not None,
        "n_routed_experts": llm.get("n_routed_experts") or top.get("n_routed_experts"),
        "min_num_patches": "min_num_patches" in (vision.get("args") or {}),
        "Omni architecture name": "Omni" in top.get("model_type", ""),
    }
    found = [name for name, is_present in signs.items() if is_present]
    if found:
        raise ValueError(
            f"This is a Nemotron Omni checkpoint (its config has: {', '.join(found)}), not Nano 2 VL. For an early "
            "export under this name, set model_type in its config.json to NemotronH_Nano_Omni_Reasoning_V3."
        )
