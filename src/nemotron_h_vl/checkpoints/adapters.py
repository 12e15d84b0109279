"""Merge a PEFT adapter into a checkpoint's weights, a layer at a time, or apply it to a loaded model."""

import importlib.util
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast, ProcessorMixin

from nemotron_h_vl.checkpoints.checks import blaming
from nemotron_h_vl.checkpoints.files import load_processor, map_tensors
from nemotron_h_vl.checkpoints.finding import PROCESSOR_SETTINGS, TEMPLATES, Source
from nemotron_h_vl.checkpoints.loading import AnyCheckpoint
from nemotron_h_vl.quantization.headers import read_headers, read_json

if TYPE_CHECKING:
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

logger = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# What PEFT may put between a layer's name and ".weight", when it saves the layer's whole matrix.
WHOLE_MATRIX = ("", ".base_layer", ".token_adapter.base_layer", ".original_module")
OTHER_MODEL = "Name the checkpoint that it was trained on."
PREFIX = "base_model.model."
SAVE_EMBEDDINGS = "Save the adapter again with save_pretrained(..., save_embedding_layers=True)."


class Adapter:
    """A folder or a repo id. Opening it reads it, so that its faults show before a checkpoint's weights are fetched."""

    def __init__(self, name: str) -> None:
        if not importlib.util.find_spec("peft"):
            raise ValueError("An adapter needs PEFT: pip install peft")
        import peft

        self.name = name
        self.source = Source(name, settings=[CONFIG_FILE, *PROCESSOR_SETTINGS, *TEMPLATES])
        self.folder = self.source.folder
        if not self.source.find(CONFIG_FILE):
            raise FileNotFoundError(f"{name} holds no adapter: it has no {CONFIG_FILE}.")
        read_json(self.folder / CONFIG_FILE)
        with blaming(str(self.folder / CONFIG_FILE)):
            self.config = peft.PeftConfig.from_pretrained(str(self.folder))
        if self.config.is_prompt_learning:
            raise ValueError(f"The adapter {name} is a learnt prompt, which cannot be merged into weights.")
        self.tensors = self._read_tensors()
        for tensor_name, tensor in self.tensors.items():
            if not tensor.isfinite().all():
                raise ValueError(f"In the adapter {name}, {tensor_name} is not finite. Use an earlier one of its run.")

    @property
    def last_trained_token(self) -> int:
        """The highest id in `trainable_token_indices`, or -1."""
        given = getattr(self.config, "trainable_token_indices", None) or []
        ids: Iterable[int] = chain(*given.values()) if isinstance(given, dict) else given
        return max(ids, default=-1)

    def load_processor(self, checkpoint: AnyCheckpoint) -> ProcessorMixin:
        """The checkpoint's, unless a processor or a tokenizer was saved beside the adapter."""
        if self.source.find("processor_config.json"):
            logger.info("Using the processor in %s", self.folder)
            return load_processor(self.folder)
        processor = checkpoint.load_processor()
        if not self.source.find("tokenizer.json"):
            return processor
        logger.info("Using the tokenizer in %s", self.folder)
        with blaming(str(self.folder / "tokenizer.json")):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(self.folder)
            processor_class: Callable[..., ProcessorMixin] = type(processor)
            return processor_class(processor.image_processor, tokenizer, chat_template=processor.chat_template)

    def merge_into(self, checkpoint: AnyCheckpoint, files: list[Path]) -> Iterator[tuple[str, Tensor]]:
        """The merged tensors, in the model's order. Whatever does not fit is refused before the first is asked for.

        `files` hold the checkpoint's unquantised weights. If the embeddings were resized for the adapter,
        `checkpoint.config` gets their size.
        """
        base = self._map_base(checkpoint, files)
        names = [name for name in base.state_dict() if name not in base.all_tied_weights_keys]
        tied = dict(base.all_tied_weights_keys)
        model = self._wrap(base, checkpoint)

        unmerged = _take_out_tuner_layers(base, names)
        model.merge_and_unload(safe_merge=True)  # what is left: modules_to_save and trainable tokens
        for copy, original in tied.items():
            is_adapted = {copy.removesuffix(".weight"), original.removesuffix(".weight")} & unmerged.keys()
            if is_adapted or not base.get_parameter(copy).equal(base.get_parameter(original)):
                raise ValueError(
                    f"The adapter {self.name} changes {copy} and {original} separately, and {checkpoint.title} "
                    "stores them as one matrix. It cannot be merged: load it with PEFT, or train it without them."
                )
        return _merge_lazily(base, names, unmerged)

    @torch.no_grad()
    def apply_to(self, model: PreTrainedModel, checkpoint: AnyCheckpoint) -> None:
        """Change the checkpoint's loaded model in place. Packed or tied weights cannot be merged into, and stay."""
        resized = self._resized_matrices(model, checkpoint)
        if resized:
            model.resize_token_embeddings(checkpoint.config.get_text_config().vocab_size, mean_resizing=False)
        for name, matrix in resized.items():
            model.get_parameter(name).copy_(matrix)
        can_merge = not checkpoint.is_quantized() and not model.all_tied_weights_keys
        wrapped = self._wrap(model, checkpoint)
        if can_merge:
            wrapped.merge_and_unload()
        model.eval()

    def _wrap(self, base: PreTrainedModel, checkpoint: AnyCheckpoint) -> "PeftModel | PeftMixedModel":
        import peft

        embeddings = checkpoint.config.get_text_config().vocab_size
        if self.last_trained_token >= embeddings:
            raise ValueError(
                f"The adapter {self.name} trains token {self.last_trained_token:,}, and the model has only "
                f"{embeddings:,} embeddings. {SAVE_EMBEDDINGS}"
            )
        with blaming(f"With {checkpoint.name}, the adapter {self.name}", OTHER_MODEL):
            model = peft.get_peft_model(base, self.config)
        mismatched = _load_weights(model, self.tensors)
        if mismatched:
            raise ValueError(
                f"The adapter {self.name} does not fit {checkpoint.name}: {len(mismatched)} tensor(s) are missing, "
                f"have no place or have another shape, such as {mismatched[0]}."
            )
        return model

    def _resized_matrices(self, model: PreTrainedModel, checkpoint: AnyCheckpoint) -> dict[str, Tensor]:
        """The embeddings and their head, if the adapter has another number of them. `checkpoint.config` gets it."""
        with_a_row_per_token = (model.get_input_embeddings(), model.get_output_embeddings())
        layers = [name for name, module in model.named_modules() if module in with_a_row_per_token]
        saved = {f"{layer}.weight": _whole_matrix(self.tensors, layer) for layer in layers}
        matrices = {name: matrix for name, matrix in saved.items() if matrix is not None}
        text_config = checkpoint.config.get_text_config()
        sizes = {len(matrix) for matrix in matrices.values()} - {text_config.vocab_size}
        if not sizes:
            return {}
        if not self.source.find("tokenizer.json"):
            raise ValueError(
                f"The adapter {self.name} has {max(sizes):,} embeddings in place of {text_config.vocab_size:,}, "
                "but no tokenizer that says which tokens they are. Save the processor beside the adapter."
            )
        for name in saved:
            if name not in matrices and name not in model.all_tied_weights_keys:
                raise ValueError(
                    f"The adapter {self.name} was trained with {max(sizes):,} embeddings, but does not hold the "
                    f"resized {name}. Train it with both {' and '.join(layers)} in modules_to_save."
                )
        text_config.vocab_size = max(sizes)
        return matrices

    def _read_tensors(self) -> dict[str, Tensor]:
        import peft

        for name in WEIGHT_FILES:
            self.source.fetch(name)
            path = self.source.find(name)
            if path:
                read_headers([path])
                with blaming(str(path)):
                    return peft.load_peft_weights(str(self.folder), device="cpu")
        raise FileNotFoundError(f"{self.name} holds no adapter: it has no {WEIGHT_FILES[0]}.")

    def _map_base(self, checkpoint: AnyCheckpoint, files: list[Path]) -> PreTrainedModel:
        """A model whose tensors are the checkpoint's files. Resized embeddings, and their head, are the adapter's."""
        tensors = map_tensors(files)
        model: PreTrainedModel = checkpoint.empty_model()
        resized = self._resized_matrices(model, checkpoint)
        if resized:
            for name, matrix in resized.items():
                tensors[name] = matrix.to(tensors.get(name, matrix).dtype, copy=True)
            model = checkpoint.empty_model()
        with blaming(f"With {checkpoint.name}, the adapter {self.name}", OTHER_MODEL):
            model.load_state_dict(tensors, strict=False, assign=True)
        model.tie_weights()
        return model


def check_vocabulary(checkpoint: AnyCheckpoint, processor: ProcessorMixin, adapter: Adapter | None) -> None:
    tokens = len(processor.tokenizer)
    embeddings = checkpoint.config.get_text_config().vocab_size
    if adapter and adapter.last_trained_token >= tokens:
        raise ValueError(
            f"The adapter {adapter.name} trains token {adapter.last_trained_token:,}, which the tokenizer does not "
            "have. Save the processor beside the adapter."
        )
    if tokens > embeddings:
        advice = (
            SAVE_EMBEDDINGS if adapter else "Call model.resize_token_embeddings(len(tokenizer)), and save it again."
        )
        raise ValueError(f"The tokenizer has {tokens:,} tokens, and the model only {embeddings:,} embeddings. {advice}")


def _whole_matrix(stored: Mapping[str, Tensor], layer: str) -> Tensor | None:
    for wrapper in WHOLE_MATRIX:
        name = f"{PREFIX}{layer}{wrapper}.weight"
        if name in stored:
            return stored[name]
    return None


def _load_weights(model: "PeftModel | PeftMixedModel", stored: dict[str, Tensor]) -> list[str]:
    """Returns the tensors that do not fit. PEFT would drop an extra one, and leave a missing one as initialised."""
    import peft

    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    mismatched = []
    for name, tensor in expected.items():
        if name not in stored or stored[name].shape != tensor.shape:
            mismatched.append(name)
    if mismatched:
        return mismatched
    result = peft.set_peft_model_state_dict(model, stored)
    unexpected: list[str] = result.unexpected_keys  # type: ignore[attr-defined]
    return [name for name in unexpected if not _is_second_copy(name, stored, expected)]


def _is_second_copy(name: str, stored: Mapping[str, Tensor], expected: Iterable[str]) -> bool:
    """With resized embeddings, PEFT saves what it has trained of them under two names, and reads only one."""
    is_in_wrapper = ".modules_to_save." in name or ".token_adapter." in name
    return is_in_wrapper and name in stored and any(stored[name].equal(stored[other]) for other in expected)


def _take_out_tuner_layers(model: nn.Module, tensor_names: list[str]) -> dict[str, "BaseTunerLayer"]:
    """Put back the layers that they wrap, which each of them can still merge itself into."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    owners = {name.rpartition(".")[0] for name in [*tensor_names, *getattr(model, "all_tied_weights_keys", ())]}
    taken: dict[str, BaseTunerLayer] = {}
    for name, module in list(model.named_modules()):
        merges_in_its_own_way = hasattr(module, "unload_and_optionally_merge_module")
        if name in owners and isinstance(module, BaseTunerLayer) and not merges_in_its_own_way:
            taken[name] = module
            model.set_submodule(name, module.get_base_layer())
    return taken


def _merge_lazily(
    model: nn.Module, names: list[str], unmerged: dict[str, "BaseTunerLayer"]
) -> Iterator[tuple[str, Tensor]]:
    """The model lets go of each tensor as it is given out, so the merged ones never add up."""
    for name in names:
        owner, _, attribute = name.rpartition(".")
        if owner in unmerged:
            _merge(unmerged.pop(owner))
        tensor = getattr(model.get_submodule(owner), attribute)
        yield name, tensor.detach()
        tensor.data = tensor.new_empty(0)


@torch.no_grad()
def _merge(layer: "BaseTunerLayer") -> None:
    """Into a copy. PEFT writes in place, and a mapped file keeps every page that was written until it is closed."""
    for parameter in layer.get_base_layer().parameters():
        parameter.data = parameter.data.clone()
    layer.merge()
