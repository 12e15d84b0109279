"""Configuration of Nemotron 3.5 Parse: a C-RADIO encoder whose output is the prefix of a small decoder."""

from collections.abc import Sequence
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from nemotron_h_vl.hf.configs import check_fixed, check_multiple, share_dtype
from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.radio.configuration_radio import RADIOConfig

AUTO_MAP = {
    "AutoConfig": "configuration_nemotron_parse.NemotronParseConfig",
    **dict.fromkeys(
        ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM"),
        "modeling_nemotron_parse.RadioMBartPrefixForCausalLM",
    ),
}
MERGED_PATCHES = 4  # neighbours in a row of the page that become one visual row
EARLIER_RELEASE = (
    "This is a Nemotron Parse release before 3.5, which shares its model_type but gives the page to its decoder by "
    "cross-attention. nemotron-h-vl does not support it. Call nemotron_h_vl.register(parse=False), and load it with "
    "its own code."
)
# Published keys that have one supported value.
FIXED_OPTIONS = {
    "tie_word_embeddings": True,
    "navit_packing": True,
    "navit_position_embedding_mode": "content_normalized_2d_interpolate",
    "navit_coordinate_frame": "content_normalized",
}
FIXED_DECODER_OPTIONS = {"add_final_layer_norm": True, "decoder_layerdrop": 0.0, "tie_word_embeddings": True}


def c_radio_v4_so400m_args() -> dict[str, Any]:
    """The training options of C-RADIOv4-SO400M that shape the network."""
    return {
        "model": "vit_so400m_patch16_224",
        "cpe_max_size": 2048,
        "cls_token_per_teacher": True,
        "teachers": [{"name": name, "use_summary": name != "sam3"} for name in ("siglip2-g", "dino_v3_7b", "sam3")],
        "register_multiple": 10,
    }


class NemotronParseTextConfig(PreTrainedConfig):
    """mBART's decoder without positions or cross-attention, and with grouped queries. The keys are mBART's."""

    model_type = "nemotron_parse_text"
    attribute_map: ClassVar[dict[str, str]] = {
        "hidden_size": "d_model",
        "intermediate_size": "decoder_ffn_dim",
        "num_attention_heads": "decoder_attention_heads",
        "num_hidden_layers": "decoder_layers",
        "num_key_value_heads": "self_attention_kv_heads",
    }

    vocab_size: int = 72512
    d_model: int = 1024
    decoder_layers: int = 10
    decoder_ffn_dim: int = 4096
    decoder_attention_heads: int = 16
    self_attention_kv_heads: int = 8
    activation_function: str = "gelu"
    scale_embedding: bool = True
    max_position_embeddings: int = 16384  # for vLLM; set from the outer config's max_sequence_length
    causal_vision_prefix: bool = True
    add_cross_attention: bool = False
    use_cache: bool = True
    bos_token_id: int | None = 0
    pad_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    # For training only.
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    init_std: float = 0.02

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)  # type: ignore[no-untyped-call]
        if self.add_cross_attention or not self.causal_vision_prefix:
            raise ValueError(EARLIER_RELEASE)
        check_fixed(self, FIXED_DECODER_OPTIONS)
        check_multiple(self, "d_model", "decoder_attention_heads")
        check_multiple(self, "decoder_attention_heads", "num_key_value_heads")

    @property
    def head_dim(self) -> int:
        return self.d_model // self.decoder_attention_heads


class NemotronParseConfig(SavesCode, PreTrainedConfig):
    """The keys and the defaults are the published ones. Unknown keys are kept.

    `encoder` and `decoder` may be given as dicts. They alone decide the sizes, which the top level only repeats.
    """

    model_type = "nemotron_parse"
    sub_configs: ClassVar[dict[str, Any]] = {"encoder": RADIOConfig, "decoder": NemotronParseTextConfig}
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012  # Trainer adds a list to it

    encoder: RADIOConfig = None  # type: ignore[assignment]
    decoder: NemotronParseTextConfig = None  # type: ignore[assignment]

    image_size: Sequence[int] = (2048, 1664)  # of the canvas: height, width
    max_sequence_length: int = 16384  # visual rows, prompt and output together
    num_extra_heads: int = 1
    class_token_start_idx: int = 52315
    legacy_causal_vision_prefix: bool = True  # despite its name, the mark of 3.5
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 0
    pad_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    # Not read by the model here. vLLM looks for them.
    image_token_index: int = 1
    navit_packing: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        encoder: RADIOConfig | dict[str, Any] = self.encoder or {}
        decoder: NemotronParseTextConfig | dict[str, Any] = self.decoder or {}
        if isinstance(encoder, dict):
            options: dict[str, Any] = {"args": c_radio_v4_so400m_args(), **encoder}
            encoder = RADIOConfig(**options)
        if isinstance(decoder, dict):
            decoder = NemotronParseTextConfig(**decoder)
        self.encoder = encoder
        self.decoder = decoder
        self.image_size = list(self.image_size)
        kwargs.pop("vocab_size", None)
        super().__post_init__(**kwargs)  # type: ignore[no-untyped-call]
        self.auto_map = dict(AUTO_MAP)  # what is saved from here holds this code, not the published code
        self.vision_spatial_dim = self.encoder.sizes.hidden_size
        self.vision_summary_dim = self.vision_spatial_dim * sum(self.encoder.class_tokens_in_summary)
        self.max_sequence_length = self.max_sequence_length  # now that there is a decoder to tell
        check_fixed(self, FIXED_OPTIONS)
        if self.num_extra_heads not in (0, 1):
            raise ValueError(f"num_extra_heads is {self.num_extra_heads!r}; only 0 and 1 are supported.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "max_sequence_length" and isinstance(self.decoder, PreTrainedConfig):
            self.decoder.max_position_embeddings = value
        super().__setattr__(name, value)  # type: ignore[no-untyped-call]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if not config_dict.get("legacy_causal_vision_prefix"):
            raise ValueError(EARLIER_RELEASE)
        return super().from_dict(config_dict, **kwargs)

    @property
    def vocab_size(self) -> int:
        """PEFT compares this with the checkpoint's, and saves the embeddings with an adapter if they were resized."""
        return self.decoder.vocab_size

    @vocab_size.setter
    def vocab_size(self, size: int) -> None:
        self.decoder.vocab_size = size

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        return self.decoder

    def to_dict(self) -> dict[str, Any]:
        saved = super().to_dict()
        saved["vocab_size"] = self.vocab_size
        share_dtype(saved, self.sub_configs)
        return saved
