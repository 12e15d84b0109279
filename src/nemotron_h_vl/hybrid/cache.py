"""What the hybrid stack remembers between calls: recurrent states, keys and values."""

from transformers import PreTrainedConfig

from nemotron_h_vl.decoding.rollback import RollbackCache


class NemotronHCache(RollbackCache):
    """The cache of `forward` and `generate`. Masked positions are counted, but not stored."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(len(config.get_text_config().hybrid_override_pattern))
