"""Merge a PEFT adapter into a checkpoint's weights."""

import importlib
import importlib.util
from typing import Any

from transformers import AutoProcessor

from nemotron_h_vl.cli.loading import Checkpoint, find_folder
from nemotron_h_vl.cli.output import report


class Adapter:
    def __init__(self, name: str) -> None:
        if not importlib.util.find_spec("peft"):
            raise ValueError("--adapter needs PEFT: pip install peft")
        self.name, self.folder = name, find_folder(name, "--adapter", ["*.json", "*.jinja", "adapter_model.*"])
        for pattern in ("adapter_config.json", "adapter_model.*"):
            if not any(self.folder.glob(pattern)):
                raise FileNotFoundError(f"--adapter {name} holds no adapter: it has no {pattern}.")

    def load_processor(self) -> Any:
        """The one that it was trained with, if that was saved beside it."""
        if not (self.folder / "processor_config.json").exists():
            return None
        report(f"Using the processor in {self.folder}")
        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    def merge_into(self, checkpoint: Checkpoint) -> Any:
        if checkpoint.is_quantized():
            raise ValueError(f"{checkpoint.name} is quantised, so nothing can be merged into it. Use the BF16 weights.")
        checkpoint.check_memory()
        peft = importlib.import_module("peft")
        settings = peft.PeftConfig.from_pretrained(self.folder)
        if settings.is_prompt_learning:
            raise ValueError(f"The adapter {self.name} is a learnt prompt, which cannot be merged into weights.")
        base = checkpoint.load_model()
        base.name_or_path = checkpoint.name  # PEFT warns if that is not the model that the adapter was trained on
        model = peft.get_peft_model(base, settings)
        tensors = peft.load_peft_weights(str(self.folder), device="cpu")
        # PEFT would drop a tensor that has no place, and leave a missing one at its initial value.
        places = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        wrong = [name for name, place in places.items() if name not in tensors or tensors[name].shape != place.shape]
        if wrong := wrong or peft.set_peft_model_state_dict(model, tensors).unexpected_keys:
            raise ValueError(
                f"The adapter {self.name} does not fit {checkpoint.name}: {len(wrong)} tensor(s) are missing, have "
                f"no place or have another shape, such as {wrong[0]}."
            )
        return model.merge_and_unload(safe_merge=True)
