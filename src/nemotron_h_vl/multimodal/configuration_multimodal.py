"""The published keys that Nano's config and Omni's have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from transformers import PreTrainedConfig
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from nemotron_h_vl.hf.configs import share_dtype
from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.media.limits import check_switch
from nemotron_h_vl.radio.configuration_radio import RADIOConfig

MODEL_AUTO_CLASSES = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")


class MultimodalConfig(SavesCode, PreTrainedConfig):
    """A subclass turns the parts into configs before it calls `__post_init__`. Its defaults are the published ones."""

    keys_to_ignore_at_inference = NemotronHConfig.keys_to_ignore_at_inference
    own_auto_map: ClassVar[Mapping[str, str]] = {}
    published_pruning_rate: ClassVar[float] = 0.7

    llm_config: NemotronHConfig = None  # type: ignore[assignment]
    vision_config: RADIOConfig = None  # type: ignore[assignment]

    patch_size: int = 16
    downsample_ratio: float = 0.5
    ps_version: str = "v2"
    vit_hidden_size: int | None = None
    projector_hidden_size: int = 20480
    img_context_token_id: int = 0
    video_pruning_rate: float = None  # type: ignore[assignment]
    for_vllm: bool = False
    eos_token_id: int | list[int] | None = None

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
        kwargs.pop("vocab_size", None)  # the language model's config alone decides it
        if self.video_pruning_rate is None:
            self.video_pruning_rate = 0.0 if self.for_vllm else self.published_pruning_rate
        self.norm_mean = list(self.norm_mean)
        self.norm_std = list(self.norm_std)
        if self.vit_hidden_size is None:
            self.vit_hidden_size = self.vision_config.sizes.hidden_size
        # What is saved from here holds this code, not the published code.
        named = kwargs.pop("auto_map", None) or {}
        others = {auto: reference for auto, reference in named.items() if not self._is_published_code(reference)}
        self.auto_map = {**self.own_auto_map, **others}
        super().__post_init__(**kwargs)  # type: ignore[no-untyped-call]
        for name in self._parts():
            part = getattr(self, name)
            part.dtype = part.dtype or self.dtype  # vLLM builds the whole model in the language model's
        self._check()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "for_vllm":
            check_switch(name, value)
            if name in vars(self) and value != self.for_vllm:
                self._switch_to_vllm(value)
        super().__setattr__(name, value)  # type: ignore[no-untyped-call]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        """Options are applied in order. The switch goes first, so that a rate given with it wins."""
        switch = {"for_vllm": kwargs["for_vllm"]} if "for_vllm" in kwargs else {}
        loaded: Any = super().from_dict(config_dict, **switch | kwargs)
        config = loaded[0] if isinstance(loaded, tuple) else loaded  # a tuple with return_unused_kwargs
        config._check_for_vllm()
        return loaded  # type: ignore[no-any-return]

    def shared_with(self, processor: Any) -> dict[str, tuple[Any, Any]]:
        """What this model's processor has to agree on: the words for each setting, its value here, and there."""
        raise NotImplementedError

    def image_settings_in_vllm(self) -> dict[str, Any]:
        """vLLM takes these settings of the image processor from this config."""
        return {"norm_mean": self.norm_mean, "norm_std": self.norm_std}

    def _is_published_code(self, reference: str) -> bool:
        """Whether this entry of `auto_map` names a class of NVIDIA's."""
        raise NotImplementedError

    def _switch_to_vllm(self, is_on: bool) -> None:
        self.video_pruning_rate = 0.0 if is_on else self.published_pruning_rate

    def _check_for_vllm(self) -> None:
        if self.for_vllm and self.vision_config.align_corners:
            raise ValueError("for_vllm=True rules out align_corners=True in vision_config. Leave out one.")

    def _check(self) -> None:
        self._check_for_vllm()
        check_pruning_rate(self.video_pruning_rate)
        vision = self.vision_config
        for name, size in (("vit_hidden_size", vision.sizes.hidden_size), ("patch_size", vision.patch_size)):
            if getattr(self, name) != size:
                raise ValueError(f"{name} is {getattr(self, name)}, but vision_config has {size}.")
        if self.ps_version not in ("v1", "v2"):
            raise ValueError(f"ps_version is {self.ps_version!r}; choose 'v1' or 'v2'.")

    def _parts(self) -> list[str]:
        return [name for name in self.sub_configs if getattr(self, name) is not None]

    @property
    def merge_size(self) -> int:
        """Patches along each side of a token."""
        return round(1 / self.downsample_ratio)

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
        share_dtype(saved, self._parts())
        return saved
