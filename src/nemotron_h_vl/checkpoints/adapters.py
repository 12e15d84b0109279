"""Merge a PEFT adapter into a checkpoint's weights."""

import importlib.util
import logging
from typing import TYPE_CHECKING, cast

from transformers import AutoProcessor, PreTrainedModel, ProcessorMixin

from nemotron_h_vl.checkpoints.finding import find_folder
from nemotron_h_vl.checkpoints.loading import AnyCheckpoint

if TYPE_CHECKING:
    from peft import PeftMixedModel, PeftModel

logger = logging.getLogger(__name__)


class Adapter:
    """A folder or a repo id. `argument` is what error messages call `name`."""

    def __init__(self, name: str, argument: str = "--adapter") -> None:
        if not importlib.util.find_spec("peft"):
            raise ValueError(f"{argument} needs PEFT: pip install peft")
        self.name = name
        self.folder = find_folder(name, argument, "adapter_model.*")
        for pattern in ("adapter_config.json", "adapter_model.*"):
            if not any(self.folder.glob(pattern)):
                raise FileNotFoundError(f"{argument} {name} holds no adapter: it has no {pattern}.")

    def load_processor(self) -> ProcessorMixin | None:
        """The one that it was trained with, if that was saved beside it."""
        if not (self.folder / "processor_config.json").exists():
            return None
        logger.info("Using the processor in %s", self.folder)
        return cast(ProcessorMixin, AutoProcessor.from_pretrained(self.folder, trust_remote_code=False))

    def merge_into(self, checkpoint: AnyCheckpoint) -> PreTrainedModel:
        import peft

        if checkpoint.is_quantized():
            raise ValueError(f"{checkpoint.name} is quantised, so nothing can be merged into it. Use the BF16 weights.")
        checkpoint.check_memory()
        peft_config = peft.PeftConfig.from_pretrained(str(self.folder))
        if peft_config.is_prompt_learning:
            raise ValueError(f"The adapter {self.name} is a learnt prompt, which cannot be merged into weights.")
        base = checkpoint.load_model()
        base.name_or_path = checkpoint.name  # PEFT warns if that is not the model that the adapter was trained on
        model = peft.get_peft_model(base, peft_config)
        mismatched = self._load_weights(model)
        if mismatched:
            raise ValueError(
                f"The adapter {self.name} does not fit {checkpoint.name}: {len(mismatched)} tensor(s) are missing, "
                f"have no place or have another shape, such as {mismatched[0]}."
            )
        return cast(PreTrainedModel, model.merge_and_unload(safe_merge=True))

    def _load_weights(self, model: "PeftModel | PeftMixedModel") -> list[str]:
        """Returns the tensors that do not fit. PEFT would drop an extra one, and leave a missing one as initialised."""
        import peft

        stored = peft.load_peft_weights(str(self.folder), device="cpu")
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        mismatched = []
        for name, tensor in expected.items():
            if name not in stored or stored[name].shape != tensor.shape:
                mismatched.append(name)
        if mismatched:
            return mismatched
        result = peft.set_peft_model_state_dict(model, stored)
        return list(result.unexpected_keys)  # type: ignore[attr-defined]
