"""The default path against the eager one, on the trained demo model and a tiny Parse."""

import os
from typing import Any

import torch
from PIL import Image
from transformers import AutoProcessor, PreTrainedModel

from benchmarks.common.inputs import QUESTION, image_inputs
from benchmarks.common.models import SMALL_VISION_ENCODER, random_parse
from benchmarks.gpu_check.comparing import answer_of, check_against_eager, check_answers
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.kept_graph import check_graph_is_kept
from benchmarks.gpu_check.workload import EAGER, TINY_PARSE_DECODER, Inputs, workload_of
from nemotron_h_vl import Conversation, NemotronH_Nano_VL_V2, NemotronNanoVLV2Processor, register
from nemotron_h_vl.decoding.graph_slot import slot_of
from nemotron_h_vl.demo import CHECKPOINT, SCENE

NEARLY_FULL = 4090  # tokens: the answer outgrows a graph's least capacity, 4,096
DEMO_WORDS = (10, 400)  # ids that are no control token
LONGEST_ANSWER = 24


def compare_with_eager(job: Job, dtype_name: str) -> None:
    # Or float32 products would be rounded to TF32.
    os.environ["TRITON_F32_DEFAULT"] = "ieee"
    torch.backends.cudnn.allow_tf32 = False
    dtype = getattr(torch, dtype_name)
    check_nano(job, dtype)
    check_parse(job, dtype)


def check_nano(job: Job, dtype: torch.dtype) -> None:
    work = workload_of(job)
    register()
    processor = AutoProcessor.from_pretrained(CHECKPOINT)
    model = NemotronH_Nano_VL_V2.from_pretrained(CHECKPOINT, dtype=torch.float32)
    inputs = image_inputs(processor, Image.open(SCENE))
    on_cpu = answer_of(model, inputs)
    model.to(work.device, dtype)
    inputs = inputs.to(work.device)
    check_answers(job, "Nano equals float32 on the CPU", answer_of(model, inputs, **EAGER), on_cpu, dtype)

    check_two_calls(job, "Nano", model, inputs)
    # With no logits or cache to return, `generate` may look for the end token a step late.
    eager = model.generate(**inputs, **EAGER, max_new_tokens=LONGEST_ANSWER)
    default = model.generate(**inputs, **work.default_path, max_new_tokens=LONGEST_ANSWER)
    job.check("An answer ends where the eager one does", torch.equal(default, eager), processor.decode(default[0]))

    eager_replies = converse(model, processor, EAGER)
    replies = converse(model, processor, work.default_path)
    job.check("A conversation equals the eager one", replies == eager_replies, f"{replies}; eager: {eager_replies}")

    check_against_eager(job, "A padded batch equals eager", model, text_inputs([5, 23, 14], work.device))
    check_against_eager(job, "Outgrowing the capacity equals eager", model, text_inputs([NEARLY_FULL], work.device))
    check_weight_changes(job, model, text_inputs([23], work.device))
    check_graph_is_kept(job, "Nano, after these changes,", model, slot_of(model).captures)
    model.release_cuda_graph()
    job.check("release_cuda_graph frees the step", slot_of(model).step is None)


def check_parse(job: Job, dtype: torch.dtype) -> None:
    work = workload_of(job)
    decoder = TINY_PARSE_DECODER | {"init_std": 0.15}  # so that the logits depend on the page and the earlier tokens
    model = random_parse(work.device, dtype, encoder=SMALL_VISION_ENCODER, decoder=decoder)
    page = work.page_inputs([(128, 96)])
    check_two_calls(job, "Parse", model, page, use_mtp=False)
    check_against_eager(job, "Parse with its MTP head equals eager", model, page, use_mtp=True)
    check_against_eager(job, "Parse on two sizes of page equals eager", model, work.page_inputs([(128, 96), (64, 48)]))


def check_two_calls(job: Job, name: str, model: PreTrainedModel, inputs: Inputs, **options: Any) -> None:
    check_against_eager(job, f"{name}'s first call equals eager", model, inputs, **options)
    captures = slot_of(model).captures
    check_against_eager(job, f"{name}'s second call equals eager", model, inputs, **options)
    check_graph_is_kept(job, name, model, captures)


@torch.no_grad()
def check_weight_changes(job: Job, model: NemotronH_Nano_VL_V2, inputs: Inputs) -> None:
    weights = dict(model.language_model.named_parameters())
    answer_of(model, inputs, **workload_of(job).default_path)  # the graph that could go stale
    for name, weight in weights.items():
        if name.endswith((".A_log", ".D", ".dt_bias")):  # the step reads float32 copies of these
            weight.add_(2)
    check_against_eager(job, "A change of weights in place equals eager", model, inputs)
    for name, weight in weights.items():
        if name.endswith(".down_proj.weight"):
            weight.data = -weight.data
    check_against_eager(job, "A change of weights' addresses equals eager", model, inputs)


def converse(model: NemotronH_Nano_VL_V2, processor: NemotronNanoVLV2Processor, options: dict[str, Any]) -> list[str]:
    chat = Conversation(model, processor)
    chat.ask(QUESTION, images=Image.open(SCENE), max_new_tokens=LONGEST_ANSWER, **options)
    chat.ask("What colour is the square?", max_new_tokens=LONGEST_ANSWER, **options)
    return [message["content"] for message in chat.messages if message["role"] == "assistant"]


def text_inputs(lengths: list[int], device: torch.device) -> Inputs:
    """Random words, padded on the left."""
    width = max(lengths)
    ids = torch.randint(*DEMO_WORDS, (len(lengths), width), generator=torch.Generator().manual_seed(0))
    first_unmasked = width - torch.tensor(lengths)
    mask = torch.arange(width) >= first_unmasked[:, None]
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}
