"""Configuration of Nemotron Nano 2 VL: a C-RADIO vision encoder, a projector and a NemotronH language model."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from transformers import PreTrainedConfig
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from nemotron_h_vl.hf.configs import share_dtype
from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.media.limits import check_switch
from nemotron_h_vl.nano.tiling import tokens_per_tile
from nemotron_h_vl.radio.configuration_radio import RADIOConfig

MODEL_AUTO_CLASSES = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")
AUTO_MAP = {
    "AutoConfig": "configuration_nemotron_h_vl.NemotronH_Nano_VL_V2_Config",
    **dict.fromkeys(MODEL_AUTO_CLASSES, "modeling_nemotron_h_vl.NemotronH_Nano_VL_V2"),
}
PUBLISHED_CLASSES = ("configuration.NemotronH_Nano_VL_V2_Config", "modeling.NemotronH_Nano_VL_V2")
PUBLISHED_PRUNING_RATE = 0.7


class NemotronH_Nano_VL_V2_Config(SavesCode, PreTrainedConfig):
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
    keys_to_ignore_at_inference = NemotronHConfig.keys_to_ignore_at_inference

    llm_config: NemotronHConfig = None  # type: ignore[assignment]
    vision_config: RADIOConfig = None  # type: ignore[assignment]

    force_image_size: int = 512
    patch_size: int = 16
    downsample_ratio: float = 0.5
    ps_version: str = "v2"
    vit_hidden_size: int | None = None
    projector_hidden_size: int = 20480
    img_context_token_id: int = 131072
    video_context_token_id: int = 131081
    video_pruning_rate: float = None  # type: ignore[assignment]
    for_vllm: bool = False
    eos_token_id: int | list[int] | None = 12

    # Not read by the model here. vLLM and scripts for the published model look for them.
    use_thumbnail: bool = True
    norm_mean: Sequence[float] = tuple(OPENAI_CLIP_MEAN)
    norm_std: Sequence[float] = tuple(OPENAI_CLIP_STD)
    img_context_token: str = "<image>"
    video_context_token: str = "<video>"
    img_start_token: str = "<img>"
    img_end_token: str = "</img>"
    template: str = "n5h_5p5_nanov2"
    image_tag_type: str = "internvl"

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
        kwargs.pop("vocab_size", None)  # the language model's config alone decides it

        if self.video_pruning_rate is None:
            self.video_pruning_rate = 0.0 if self.for_vllm else PUBLISHED_PRUNING_RATE
        self.norm_mean = list(self.norm_mean)
        self.norm_std = list(self.norm_std)
        if self.vit_hidden_size is None:
            self.vit_hidden_size = self.vision_config.sizes.hidden_size
        # What is saved from here holds this code, not the published code.
        named = kwargs.pop("auto_map", None) or {}
        self.auto_map = AUTO_MAP | {auto: cls for auto, cls in named.items() if not cls.endswith(PUBLISHED_CLASSES)}
        super().__post_init__(**kwargs)  # type: ignore[no-untyped-call]
        for part in (self.llm_config, self.vision_config):
            part.dtype = part.dtype or self.dtype  # vLLM builds the whole model in the language model's
        self._check()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "for_vllm":
            check_switch(name, value)
            is_switched = name in vars(self) and value != self.for_vllm
            if is_switched:
                self.vision_config.align_corners = not value
                self.video_pruning_rate = 0.0 if value else PUBLISHED_PRUNING_RATE
        super().__setattr__(name, value)  # type: ignore[no-untyped-call]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        """Options are applied in order. The switch goes first, so that a rate given with it wins."""
        switch = {"for_vllm": kwargs["for_vllm"]} if "for_vllm" in kwargs else {}
        loaded: Any = super().from_dict(config_dict, **switch | kwargs)
        config = loaded[0] if isinstance(loaded, tuple) else loaded  # a tuple with return_unused_kwargs
        config._check_corners()
        return loaded  # type: ignore[no-any-return]

    def _check_corners(self) -> None:
        if self.for_vllm and self.vision_config.align_corners:
            raise ValueError("for_vllm=True rules out align_corners=True in vision_config. Leave out one.")

    def _check(self) -> None:
        self._check_corners()
        tokens_per_tile(self.force_image_size, self.patch_size, self.downsample_ratio)
        check_pruning_rate(self.video_pruning_rate)
        vision = self.vision_config
        for name, size in (("vit_hidden_size", vision.sizes.hidden_size), ("patch_size", vision.patch_size)):
            if getattr(self, name) != size:
                raise ValueError(f"{name} is {getattr(self, name)}, but vision_config has {size}.")
        if self.ps_version not in ("v1", "v2"):
            raise ValueError(f"ps_version is {self.ps_version!r}; choose 'v1' or 'v2'.")

    @property
    def mamba_backend(self) -> str:
        """`"auto"`, `"cuda"` or `"torch"`: what runs the Mamba layers."""
        return self.llm_config.mamba_backend

    @mamba_backend.setter
    def mamba_backend(self, backend: str) -> None:
        self.llm_config.mamba_backend = backend

    @property
    def vocab_size(self) -> int:
        """PEFT compares this with the checkpoint's, and saves the embeddings with an adapter if they were resized."""
        return self.llm_config.vocab_size

    @vocab_size.setter
    def vocab_size(self, size: int) -> None:
        self.llm_config.vocab_size = size

    def to_dict(self) -> dict[str, Any]:
        saved = super().to_dict()
        share_dtype(saved, self.sub_configs)
        return saved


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
            f"This is a Nemotron Omni checkpoint (its config has: {', '.join(found)}), which nemotron-h-vl does not "
            "support. Load it with its own code, without calling nemotron_h_vl.register()."
        )
