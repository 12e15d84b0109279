"""The models, inputs and lengths of a real run and of a rehearsal. The stages are the same for both."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.common.inputs import A4, PARSE_PROMPT, THIRTEEN_TILES, image_inputs
from benchmarks.common.measure import CPU, median_seconds
from benchmarks.common.models import (
    NANO_OMNI_LAYERS,
    NARROW_LAYERS,
    SMALL_VISION_ENCODER,
    SMALL_VOCABULARY,
    nano_config,
    nano_processor,
    random_nano,
)
from benchmarks.gpu_check.job import Job
from nemotron_h_vl import (
    NemotronH_Nano_VL_V2,
    NemotronH_Nano_VL_V2_Config,
    NemotronNanoVLV2Processor,
    NemotronParseImageProcessor,
)
from nemotron_h_vl.demo import SCENE

DTYPE = torch.bfloat16
EAGER = {"disable_compile": True}
SHORT_ANSWER = 8  # tokens: enough for a graph to be captured and replayed
TINY_PARSE_DECODER = {
    "d_model": 64,
    "decoder_layers": 2,
    "decoder_ffn_dim": 128,
    "decoder_attention_heads": 4,
    "self_attention_kv_heads": 2,
}
TINY_EXPERTS = {
    "hybrid_override_pattern": "ME*",
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
}
Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    device: torch.device
    default_path: dict[str, Any]  # the options of `generate` that give a GPU's default: the static step
    nano_sizes: dict[str, Any]
    parse_sizes: dict[str, Any]
    expert_sizes: dict[str, Any]
    tile_size: int
    page_size: tuple[int, int]
    page_tokens: int
    batch_pages: int
    context: int  # tokens
    long_context: int
    training_tokens: int
    frames: int
    steps: int  # timed in a call of `generate`; with the context, they stay within a graph's least capacity
    slow_steps: int  # the same, for eager decoding
    repeats: int
    copied_bytes: int  # to measure the bandwidth
    matrix_size: int  # to measure the rate of arithmetic

    def processor(self) -> NemotronNanoVLV2Processor:
        return nano_processor(image_size=self.tile_size)

    def config(self) -> NemotronH_Nano_VL_V2_Config:
        return nano_config(self.processor(), force_image_size=self.tile_size, dtype=DTYPE, **self.nano_sizes)

    def nano(self) -> NemotronH_Nano_VL_V2:
        model = random_nano(self.config(), self.device, DTYPE)
        never_stop(model)
        return model

    def picture_inputs(self) -> Inputs:
        return dict(image_inputs(self.processor(), picture()).to(self.device))

    def page_inputs(self, sizes: list[tuple[int, int]]) -> Inputs:
        pages = NemotronParseImageProcessor()([picture().resize(size) for size in sizes], return_tensors="pt")
        prompts = torch.tensor([PARSE_PROMPT] * len(sizes), device=self.device)
        return {"input_ids": prompts, **pages.to(self.device)}

    def seconds(self, function: Callable[[], object]) -> float:
        """The median, after a call to warm up."""
        return median_seconds([function], self.device, self.repeats)[0]

    def seconds_to_first_token(self, model: PreTrainedModel, inputs: Inputs, **options: Any) -> float:
        return self.seconds(lambda: model.generate(**inputs, **options, max_new_tokens=1))

    def seconds_a_step(self, model: PreTrainedModel, inputs: Inputs, steps: int, **options: Any) -> float:
        prompt_length = inputs["input_ids"].shape[1]

        def generate(tokens: int) -> None:
            made = model.generate(**inputs, **options, max_new_tokens=tokens).shape[1] - prompt_length
            if made != tokens:
                raise RuntimeError(f"generate stopped after {made} of {tokens} tokens, so it cannot be timed.")

        return self.seconds_an_extra_token(generate, steps)

    def seconds_an_extra_token(self, generate: Callable[[int], object], steps: int) -> float:
        """From a short and a long answer. Timing each token would make the host wait for it, and slow what it times."""
        answers = [partial(generate, SHORT_ANSWER), partial(generate, SHORT_ANSWER + steps)]
        short, long = median_seconds(answers, self.device, self.repeats)
        return (long - short) / steps


FULL = Workload(
    device=torch.device("cuda", 0),
    default_path={},
    nano_sizes={},
    parse_sizes={},
    expert_sizes=NANO_OMNI_LAYERS | {"vocab_size": 131072},
    tile_size=512,
    page_size=A4,
    page_tokens=2000,
    batch_pages=32,
    context=3400,
    long_context=131_000,
    training_tokens=2048,
    frames=64,
    steps=128,
    slow_steps=16,
    repeats=3,
    copied_bytes=2**30,
    matrix_size=8192,
)
REHEARSAL = Workload(
    device=CPU,
    default_path={"cache_implementation": "static"},
    nano_sizes={
        "llm_config": NARROW_LAYERS | {"hybrid_override_pattern": "M*-", "vocab_size": SMALL_VOCABULARY},
        "vision_config": SMALL_VISION_ENCODER,
        "projector_hidden_size": 64,
    },
    parse_sizes={"encoder": SMALL_VISION_ENCODER, "decoder": TINY_PARSE_DECODER},
    expert_sizes=NARROW_LAYERS | TINY_EXPERTS,
    tile_size=64,
    page_size=(128, 96),
    page_tokens=4,
    batch_pages=2,
    context=40,
    long_context=300,
    training_tokens=32,
    frames=4,
    steps=8,
    slow_steps=8,
    repeats=1,
    copied_bytes=2**22,
    matrix_size=64,
)


def workload_of(job: Job) -> Workload:
    return REHEARSAL if job.is_rehearsal else FULL


def picture() -> Image.Image:
    return Image.open(SCENE).convert("RGB").resize(THIRTEEN_TILES)


def never_stop(model: PreTrainedModel) -> None:
    """Give the end tokens a logit of zero, which never wins. `generate` still looks for them, as for a user."""
    end_tokens = model.generation_config.eos_token_id
    model.get_output_embeddings().weight.data[end_tokens] = 0
