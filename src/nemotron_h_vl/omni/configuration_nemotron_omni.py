"""Configurations of Nemotron 3 Nano Omni and Nemotron 3.5 Super VL."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

from nemotron_h_vl.hf.configs import check_fixed
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.multimodal.configuration_multimodal import MODEL_AUTO_CLASSES, MultimodalConfig
from nemotron_h_vl.omni.grids import FRAMES_PER_PAIR, MERGE_SIZE
from nemotron_h_vl.omni.published_sizes import NANO_OMNI, SUPER_VL
from nemotron_h_vl.radio.configuration_radio import VIT_SIZES, RADIOConfig
from nemotron_h_vl.sound.configuration_sound import SoundConfig

FIXED_OPTIONS = {"downsample_ratio": 1 / MERGE_SIZE, "video_temporal_patch_size": FRAMES_PER_PAIR}
FIXED_VISION_OPTIONS = {
    "align_corners": False,
    "video_temporal_patch_size": FRAMES_PER_PAIR,
    "separate_video_embedder": True,
    "num_channels": 3,
    "layer_norm_eps": 1e-6,
    "use_swiglu_ffn": False,
}
IMAGE_SIZES = ("min_num_patches", "max_num_patches")
# What transformers' own class saves, and the published name for it.
OTHER_NAMES = {
    "text_config": "llm_config",
    "audio_config": "sound_config",
    "image_token_id": "img_context_token_id",
    "audio_token_id": "sound_context_token_id",
    "vision_hidden_size": "vit_hidden_size",
}


def _auto_map(model_name: str) -> dict[str, str]:
    models = dict.fromkeys(MODEL_AUTO_CLASSES, f"modeling_nemotron_omni.{model_name}")
    return {"AutoConfig": f"configuration_nemotron_omni.{model_name}_Config", **models}


class OmniVisionConfig(RADIOConfig):
    """Nano Omni describes its encoder by `args`, as Nano 2 VL does. Super VL states the sizes, by other names."""

    model_type = "radio"

    align_corners: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        if self.intermediate_size is None and self.hidden_size is not None:
            self.intermediate_size = int(self.hidden_size * kwargs.get("mlp_ratio", 4))
        if self.args is None and "num_cls_tokens" in kwargs:
            self.args = self._args_from(kwargs)
        super().__post_init__(**kwargs)
        check_fixed(self, FIXED_VISION_OPTIONS)

    def _args_from(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        """The same encoder in Nano Omni's terms, which are the only ones that vLLM reads."""
        in_summary = stated.get("summary_idxs") or ()
        classes = range(stated["num_cls_tokens"])
        args = {
            "cpe_max_size": stated.get("max_img_size", 2048),
            "cpe_num_registers": stated.get("num_registers", 0),
            "cls_token_per_teacher": True,
            "teachers": [{"name": f"teacher_{index}", "use_summary": index in in_summary} for index in classes],
        }
        args |= {name: stated[name] for name in IMAGE_SIZES if name in stated}
        for name, sizes in VIT_SIZES.items():
            if sizes._asdict() == self._explicit_sizes():
                args["model"] = name
        return args

    def to_dict(self) -> dict[str, Any]:
        """Other libraries take a key that is there for one that is set."""
        saved = super().to_dict()
        for name in self.sizes._fields:
            if saved[name] is None:
                del saved[name]
        return saved


class NemotronH_Nano_Omni_Reasoning_V3_Config(MultimodalConfig):
    """The keys are the published ones and the defaults are the 30B model's. Unknown keys are kept.

    The parts may be given as dicts. Without a `sound_config`, a config that has other parts describes no sound encoder.
    Switching `for_vllm` sets `video_pruning_rate` to vLLM's or the published value.
    """

    model_type = "NemotronH_Nano_Omni_Reasoning_V3"
    sub_configs: ClassVar[dict[str, Any]] = {
        "llm_config": NemotronHConfig,
        "vision_config": OmniVisionConfig,
        "sound_config": SoundConfig,
    }
    attribute_map: ClassVar[dict[str, str]] = {
        "text_config": "llm_config",
        "image_token_id": "img_context_token_id",
        "audio_token_id": "sound_context_token_id",
    }
    own_auto_map = _auto_map("NemotronH_Nano_Omni_Reasoning_V3")
    published_parts: ClassVar[Mapping[str, Any]] = NANO_OMNI

    vision_config: OmniVisionConfig = None  # type: ignore[assignment]
    sound_config: SoundConfig | None = None

    img_context_token_id: int = 18
    sound_context_token_id: int = 27
    video_temporal_patch_size: int = FRAMES_PER_PAIR
    eos_token_id: int | list[int] | None = 11

    # Not read by the model here. vLLM looks for them.
    force_image_size: int | None = 512
    sound_context_token: str = "<so_embedding>"

    def __post_init__(self, **kwargs: Any) -> None:
        for other_name, name in OTHER_NAMES.items():
            value = kwargs.pop(other_name, None)
            if value is not None:
                setattr(self, name, value)
        published = copy.deepcopy(self.published_parts)
        if self.llm_config is not None:
            published = {**published, "sound_config": None}
        for name, part_class in self.sub_configs.items():
            part = published[name] if getattr(self, name) is None else getattr(self, name)
            if isinstance(part, Mapping):
                part = part_class(**{key: value for key, value in part.items() if key != "model_type"})
            setattr(self, name, part)
        kwargs.pop("model_type", None)  # an early export has Nano 2 VL's
        super().__post_init__(**kwargs)

    def shared_with(self, processor: Any) -> dict[str, tuple[Any, Any]]:
        pairs = {"the size of a patch (patch_size)": (self.patch_size, processor.image_processor.patch_size)}
        if self.sound_config is not None:
            ids = (self.sound_context_token_id, processor.audio_token_id)
            pairs["the id of <so_embedding> (sound_context_token_id)"] = ids
        return pairs

    def image_settings_in_vllm(self) -> dict[str, Any]:
        vision = self.vision_config
        settings = super().image_settings_in_vllm() | {name: vision.args.get(name) for name in IMAGE_SIZES}
        if getattr(vision, "video_target_num_patches", None) is not None:  # or else it takes the image processor's
            settings["video_target_num_patches"] = vision.video_target_num_patches
            settings["video_maintain_aspect_ratio"] = getattr(vision, "video_maintain_aspect_ratio", False)
        return settings

    def _is_published_code(self, reference: str) -> bool:
        module, _, name = reference.rpartition(".")
        return name.startswith("NemotronH_") and not module.endswith("_nemotron_omni")

    def _check(self) -> None:
        check_fixed(self, FIXED_OPTIONS)
        super()._check()

    @property
    def has_vision_final_layernorm(self) -> bool:
        """No key says so: a checkpoint has that norm if it has a draft head."""
        return bool(self.llm_config.num_nextn_predict_layers)


class NemotronH_Omni_Reasoning_V3_Config(NemotronH_Nano_Omni_Reasoning_V3_Config):
    """The same keys, with the 120B model's defaults. transformers has a class of its own for this `model_type`."""

    model_type = "nemotron_h_omni"
    own_auto_map = _auto_map("NemotronH_Omni_Reasoning_V3")
    published_parts = SUPER_VL
    published_pruning_rate = 0.0
