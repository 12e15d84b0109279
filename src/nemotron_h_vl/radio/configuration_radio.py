"""Sizes of the C-RADIO vision encoder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from nemotron_h_vl.hf.remote_code import SavesCode


class ViTSizes(NamedTuple):
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int


VIT_SIZES = {
    "vit_small_patch16_224": ViTSizes(384, 12, 6, 1536),
    "vit_base_patch16_224": ViTSizes(768, 12, 12, 3072),
    "vit_large_patch16_224": ViTSizes(1024, 24, 16, 4096),
    "vit_so400m_patch16_224": ViTSizes(1152, 27, 16, 4304),
    "vit_huge_patch16_224": ViTSizes(1280, 32, 16, 5120),
}

AUTO_MAP = {"AutoConfig": "configuration_radio.RADIOConfig", "AutoModel": "modeling_radio.RADIOModel"}
# C-RADIO's users load a `CLIPImageProcessor` from the encoder's folder. It only scales pixels to [0, 1].
PREPROCESSOR = {
    "image_processor_type": "CLIPImageProcessor",
    "do_center_crop": False,
    "do_normalize": False,
    "do_resize": False,
}


def c_radio_v2_h_args() -> dict[str, Any]:
    """The training options of C-RADIOv2-H that shape the network."""
    return {
        "model": "vit_huge_patch16_224",
        "cpe_max_size": 2048,
        "cls_token_per_teacher": True,
        "teachers": [{"name": name, "use_summary": name != "sam"} for name in ("clip", "siglip", "dino_v2", "sam")],
        "register_multiple": 16,
    }


class RADIOConfig(SavesCode, PreTrainedConfig):
    """A C-RADIO encoder, described by its training options `args` as in the published checkpoints.

    The sizes come from the ViT named by `args["model"]`. Each explicit size replaces that ViT's, and with all four
    no name is needed. `align_corners` says how the position table is resampled: True as in the published
    Hugging Face code, False as in vLLM.
    """

    model_type = "c_radio"

    args: dict[str, Any] = None  # type: ignore[assignment]
    patch_size: int = 16
    align_corners: bool = True
    hidden_size: int | None = None
    num_hidden_layers: int | None = None
    num_attention_heads: int | None = None
    intermediate_size: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        # Ours is that of an encoder that was saved by itself. The published map names another repo.
        saved_map = kwargs.pop("auto_map", None) or {}
        if saved_map.get("AutoConfig") == AUTO_MAP["AutoConfig"]:
            self.auto_map = dict(AUTO_MAP)
        super().__post_init__(**kwargs)  # type: ignore[no-untyped-call]
        if self.args is None:
            self.args = c_radio_v2_h_args()
            if len(self._explicit_sizes()) == len(ViTSizes._fields):
                del self.args["model"]
        width, _, heads, _ = self.sizes
        if width % heads:
            raise ValueError(f"The vision encoder's hidden_size, {width}, is not a multiple of its {heads} heads.")
        for name in ("model_norm", "vitdet_window_size", "feature_normalizer_config"):
            value = self.args.get(name) or getattr(self, name, None)
            if value:
                raise ValueError(f"A C-RADIO encoder with {name}={value!r} is not supported.")

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)
        Path(save_directory, "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR, indent=2) + "\n")

    def _explicit_sizes(self) -> dict[str, int]:
        sizes = {name: getattr(self, name) for name in ViTSizes._fields}
        return {name: size for name, size in sizes.items() if size is not None}

    @property
    def sizes(self) -> ViTSizes:
        explicit = self._explicit_sizes()
        if len(explicit) == len(ViTSizes._fields):
            return ViTSizes(**explicit)
        name = self.args.get("model")
        if name not in VIT_SIZES:
            raise ValueError(
                f"Unknown ViT {name!r} in vision_config.args['model']. Name one of {', '.join(VIT_SIZES)}, "
                f"or give vision_config all of {', '.join(ViTSizes._fields)}."
            )
        return VIT_SIZES[name]._replace(**explicit)

    @property
    def position_grid(self) -> int:
        """Side of the square position table, in patches."""
        return int(self.args.get("cpe_max_size") or 2048) // self.patch_size

    @property
    def class_tokens_in_summary(self) -> list[bool]:
        """One entry per class token: whether it is part of the summary."""
        if not self.args.get("cls_token_per_teacher"):
            return [True]
        # A teacher that is listed twice has one token.
        by_teacher = {teacher["name"]: teacher.get("use_summary", True) for teacher in self.args["teachers"]}
        return list(by_teacher.values())

    @property
    def num_prefix_tokens(self) -> int:
        """Class tokens and registers, which go in front of the patches."""
        classes = len(self.class_tokens_in_summary)
        registers: int = self.args.get("cpe_num_registers") or 0
        multiple = self.args.get("register_multiple")
        if multiple and not registers:
            registers = multiple - classes % multiple
        return classes + registers
