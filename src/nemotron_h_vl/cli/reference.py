"""`nemotron-h-vl reference`: record what the model gives for each case, for `compare`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor
from transformers import BatchFeature, GenerationConfig

from nemotron_h_vl.checkpoints.loading import ChatCheckpoint, open_chat_checkpoint
from nemotron_h_vl.checkpoints.staging import check_destination, staged
from nemotron_h_vl.cli.arguments import Options, only_limits
from nemotron_h_vl.cli.cases import make_request
from nemotron_h_vl.cli.json_lines import read_objects
from nemotron_h_vl.cli.models import LESS_INPUT, check_flags
from nemotron_h_vl.cli.output import USER_ERRORS, describe, report
from nemotron_h_vl.cli.records import Candidate, Record
from nemotron_h_vl.client.openai import JsonObject
from nemotron_h_vl.layers.pruning import count_kept
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor

KEPT_BYTES = 10**9  # of encoded cases, which wait for the model. Any further ones are encoded again


def run(args: Namespace, options: Options) -> None:
    check_destination(args.output, args.overwrite, args.cases)
    if args.output.is_dir():
        raise IsADirectoryError(f"{args.output} is a folder. Name a file to write.")
    cases = read_objects(args.cases)
    checkpoint = open_chat_checkpoint(args.model, args.revision, args.device, args.dtype)
    check_flags(args, checkpoint)
    processor = checkpoint.load_processor()
    _apply_flags(args, checkpoint, processor)
    limits = processor.image_processor.limits(**only_limits(options))

    requests = {}
    encoded = {}
    total_bytes = 0
    for line, case in cases.items():  # every case is tried before the weights are loaded
        with _naming_line(args.cases, line):
            requests[line] = make_request(case, args.cases.parent, args.max_new_tokens, limits)
            inputs = _encode(processor, requests[line], options)
        total_bytes += sum(tensor.nbytes for tensor in inputs.values())
        if total_bytes <= KEPT_BYTES:
            encoded[line] = inputs
    checkpoint.check_memory()

    with staged(args.output, args.overwrite) as path, path.open("w", encoding="utf-8") as file:
        model = checkpoint.load_model()
        model.generation_config = GenerationConfig(  # greedy, whatever the checkpoint suggests
            eos_token_id=model.generation_config.eos_token_id, pad_token_id=processor.tokenizer.pad_token_id
        )
        for line, request in requests.items():
            name = str(cases[line].get("name", f"line {line}"))
            inputs = encoded.pop(line) if line in encoded else _encode(processor, request, options)
            with _naming_line(args.cases, line), checkpoint.explaining_memory(LESS_INPUT):
                record = _make_record(model, processor, name, request, inputs, args.top_logprobs)
            print(json.dumps(record), file=file)
            report(f"{name}: {record['prompt_tokens']} + {len(record['token_ids'])} tokens")
    report(f"Wrote {args.output}")


def _apply_flags(args: Namespace, checkpoint: ChatCheckpoint, processor: MultimodalProcessor) -> None:
    if args.for_vllm:
        checkpoint.config.for_vllm = True
        processor.for_vllm = True
    if args.video_pruning_rate is not None:  # after `for_vllm`, which sets a rate too
        checkpoint.config.video_pruning_rate = args.video_pruning_rate


@contextmanager
def _naming_line(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except (*USER_ERRORS, TypeError) as error:
        raise ValueError(f"{path}, line {line}: {describe(error)}") from error


def _encode(processor: MultimodalProcessor, request: JsonObject, options: Options) -> BatchFeature:
    options = options | request.get("mm_processor_kwargs", {})
    inputs: BatchFeature = processor.apply_chat_template(
        request["messages"],
        tools=request.get("tools"),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        sanitize_control_tokens=False,  # a server does not escape the control tokens in a message
        **options,
    )
    return inputs


def _make_record(
    model: MultimodalModel,
    processor: MultimodalProcessor,
    name: str,
    request: JsonObject,
    inputs: BatchFeature,
    top: int,
) -> Record:
    output = model.generate(
        **inputs.to(model.device),
        max_new_tokens=request["max_tokens"],
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt_ids = inputs["input_ids"][0].tolist()
    steps = [_likeliest_tokens(logits[0], top, processor) for logits in output.logits]
    return Record(
        name=name,
        for_vllm=model.config.for_vllm,
        image_token_id=model.img_context_token_id,
        video_token_id=getattr(model, "video_context_token_id", model.img_context_token_id),
        prompt_tokens=len(prompt_ids) - _count_pruned(model, inputs),
        prompt_token_ids=prompt_ids,
        token_ids=output.sequences[0, -len(steps) :].tolist(),
        top_logprobs=steps,
        request=request,
    )


def _likeliest_tokens(logits: Tensor, top: int, processor: MultimodalProcessor) -> list[Candidate]:
    # Stable, so that a tie goes to the token that greedy decoding chose.
    logprobs, ids = logits.log_softmax(0).sort(descending=True, stable=True)
    candidates = []
    for token_id, logprob in zip(ids[:top].tolist(), logprobs[:top].tolist(), strict=True):
        candidates.append((token_id, logprob, processor.tokenizer.decode([token_id])))
    return candidates


def _count_pruned(model: MultimodalModel, inputs: BatchFeature) -> int:
    encoding = model.start_encoding(model.media_class.take_from(dict(inputs)))
    rate = model.video_pruning_rate
    return sum(items * tokens - count_kept(items, tokens, rate) for items, tokens in encoding.video_shapes())
