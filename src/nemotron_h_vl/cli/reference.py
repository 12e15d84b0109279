"""`nemotron-h-vl reference`: record what the model gives for each case, for `compare`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import BatchFeature, GenerationConfig

from nemotron_h_vl.checkpoints.loading import NanoCheckpoint
from nemotron_h_vl.checkpoints.staging import check_destination, staged
from nemotron_h_vl.cli.answering import explain_out_of_memory
from nemotron_h_vl.cli.cases import make_request
from nemotron_h_vl.cli.json_lines import read_objects
from nemotron_h_vl.cli.output import USER_ERRORS, report
from nemotron_h_vl.layers.pruning import count_kept
from nemotron_h_vl.media.limits import LIMIT_NAMES


def run(args: Namespace, options: dict[str, Any]) -> None:
    check_destination(args.output, args.overwrite, args.cases)
    if args.output.is_dir():
        raise IsADirectoryError(f"{args.output} is a folder. Name a file to write.")
    cases, checkpoint = read_objects(args.cases), NanoCheckpoint(args.model)
    processor, config = checkpoint.load_processor(), checkpoint.config
    if args.for_vllm:
        config.for_vllm = processor.for_vllm = True
    if args.video_pruning_rate is not None:
        config.video_pruning_rate = args.video_pruning_rate
    config.dtype = args.dtype or config.dtype
    limits = processor.image_processor.limits(**{name: options[name] for name in options.keys() & LIMIT_NAMES})

    requests = {}
    for line, case in cases.items():  # every case is tried before the weights are loaded
        with _naming(args.cases, line):
            requests[line] = make_request(case, args.cases.parent, args.max_new_tokens, limits)
            _encode(processor, requests[line], options)
    checkpoint.check_memory()

    with staged(args.output, args.overwrite) as path, path.open("w", encoding="utf-8") as file:
        model = checkpoint.load_model()
        model.generation_config = GenerationConfig(  # greedy, whatever the checkpoint suggests
            eos_token_id=model.generation_config.eos_token_id, pad_token_id=processor.tokenizer.pad_token_id
        )
        for line, request in requests.items():
            name, inputs = str(cases[line].get("name", f"line {line}")), _encode(processor, request, options)
            with _naming(args.cases, line), explain_out_of_memory():
                answer = _answer(model, processor.tokenizer, inputs, request["max_tokens"], args.top_logprobs)
            record = {"name": name, **_describe_prompt(model, inputs), **answer, "request": request}
            print(json.dumps(record), file=file)
            report(f"{name}: {record['prompt_tokens']} + {len(answer['token_ids'])} tokens")
    report(f"Wrote {args.output}")


@contextmanager
def _naming(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except (*USER_ERRORS, TypeError) as error:
        raise ValueError(f"{path}, line {line}: {error}") from error


def _encode(processor: Any, request: dict[str, Any], options: dict[str, Any]) -> BatchFeature:
    inputs: BatchFeature = processor.apply_chat_template(
        request["messages"],
        tools=request.get("tools"),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        sanitize_control_tokens=False,  # a server tokenises the rendered text, typed control tokens included
        **options | request.get("mm_processor_kwargs", {}),
    )
    return inputs


def _describe_prompt(model: Any, inputs: BatchFeature) -> dict[str, Any]:
    """`prompt_tokens` is their number after pruning."""
    ids, per_frame, rate = inputs["input_ids"][0].tolist(), model.num_image_token, model.video_pruning_rate
    frames = map(int, inputs.get("video_num_frames", ()))
    dropped = sum(count * per_frame - count_kept(count, per_frame, rate) for count in frames)
    return {
        "for_vllm": model.config.for_vllm,
        "image_token_id": model.img_context_token_id,
        "video_token_id": model.video_context_token_id,
        "prompt_tokens": len(ids) - dropped,
        "prompt_token_ids": ids,
    }


def _answer(model: Any, tokenizer: Any, inputs: BatchFeature, max_tokens: int, top: int) -> dict[str, Any]:
    """`top_logprobs` has, for each step, the best `[id, log-probability, text]`."""
    output = model.generate(
        **inputs.to(model.device), max_new_tokens=max_tokens, output_logits=True, return_dict_in_generate=True
    )
    steps = []
    for logits in output.logits:
        # Stable, so that a tie goes to the token that greedy decoding chose.
        logprobs, ids = (each[:top].tolist() for each in logits[0].log_softmax(0).sort(descending=True, stable=True))
        steps.append([[id_, logprob, tokenizer.decode([id_])] for id_, logprob in zip(ids, logprobs, strict=True)])
    return {"token_ids": output.sequences[0, -len(steps) :].tolist(), "top_logprobs": steps}
