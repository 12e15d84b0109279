"""Train the demo checkpoint from a seed, and score it on scenes that it has not seen.

python -m nemotron_h_vl.demo.train FOLDER [--seed N] [--steps N]
"""

import argparse
import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tqdm import trange
from transformers import BatchFeature, PreTrainedTokenizerFast

from nemotron_h_vl.demo.scenes import Example, make_examples, pan
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.nano.image_processing import NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.nano.modeling_nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor
from nemotron_h_vl.ops.cross_entropy import IGNORED_LABEL

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<SPECIAL_10>", "<SPECIAL_11>", "<SPECIAL_12>"]
SPECIAL_TOKENS += ["<image>", "<img>", "</img>", "<video>"]
TILE, PATCH = 48, 8
BATCH, PEAK_RATE, WARM_UP_STEPS = 32, 1.5e-3, 200
AS_INPUTS: dict[str, Any] = {
    "add_generation_prompt": True,
    "tokenize": True,
    "return_dict": True,
    "return_tensors": "pt",
}


def make_processor(rng: Random) -> NemotronNanoVLV2Processor:
    """The tokenizer is byte-level, so that any question can be asked, and has a token for each word of the task."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    corpus = [
        "System\n",
        "User\n",
        "Assistant\n",
        "<think></think>",
        "This is a video:\nFrame 1 sampled at 0.50 seconds: ",
    ]
    corpus += [text for _ in range(1000) for text in make_examples(rng, 1)[0][1:]]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    return NemotronNanoVLV2Processor(
        NemotronNanoVLV2ImageProcessor(image_size=TILE, patch_size=PATCH, max_num_tiles=4),
        PreTrainedTokenizerFast(
            tokenizer_object=tokenizer,
            bos_token="<s>",
            eos_token="<SPECIAL_12>",
            unk_token="<unk>",
            padding_side="left",
        ),
    )


def make_model(processor: NemotronNanoVLV2Processor) -> NemotronH_Nano_VL_V2:
    tokenizer = processor.tokenizer
    language = {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "hybrid_override_pattern": "M*-M*-",
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 32,
        "initializer_range": 0.06,
    }
    vision = {
        "args": {"cpe_max_size": TILE},
        "patch_size": PATCH,
        "hidden_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "intermediate_size": 192,
        "initializer_range": 0.04,
    }
    config = {
        "llm_config": language,
        "vision_config": vision,
        "force_image_size": TILE,
        "patch_size": PATCH,
        "projector_hidden_size": 192,
        "img_context_token_id": processor.image_token_id,
        "video_context_token_id": processor.video_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return NemotronH_Nano_VL_V2(NemotronH_Nano_VL_V2_Config.from_dict(config))


def question(example: Example, *media: dict[str, Any], think: bool = False) -> dict[str, Any]:
    return {"role": "user", "content": [*media, {"type": "text", "text": example.question + " /think" * think}]}


def make_chat(rng: Random, scenes: int, as_video: bool) -> tuple[list[dict[str, Any]], str]:
    """Messages that end in a question on the last of these scenes, and the reply to it."""
    messages, think = [], not as_video and rng.random() < 0.15
    for _ in range(scenes):
        examples = make_examples(rng, rng.randint(1, 4 - scenes))
        image = examples[0].image
        media = [{"type": "video", "video": pan(image, rng)} if as_video else {"type": "image", "image": image}]
        for example in examples:
            messages += [question(example, *media, think=think), {"role": "assistant", "content": example.answer}]
            media = []
    return messages[:-1], f"{example.reasoning}\n</think>\n\n" * think + f"{example.answer}\n<SPECIAL_12>"


def training_batch(processor: NemotronNanoVLV2Processor, rng: Random, is_late: bool) -> BatchFeature:
    """Shapes are learnt on single tiles, which are cheap. Grids, second images and videos join in late."""
    kind = rng.choice((1, 1, 1, 1, 1, 2, 4, 4, 6, 12, "two images", "video")) if is_late else 1
    size = BATCH // 2 if kind in ("video", 12) else BATCH
    chats = [make_chat(rng, 2 if kind == "two images" else 1, kind == "video") for _ in range(size)]
    batch: BatchFeature = processor.apply_chat_template(
        [messages for messages, _ in chats],
        **AS_INPUTS,
        return_assistant_tokens_mask=True,
        max_num_tiles=kind if isinstance(kind, int) else rng.choice((1, 4)),
        fps=rng.choice((None, 1, 2, 2)),
    )
    replies = processor.tokenizer(
        [reply for _, reply in chats], padding=True, padding_side="right", return_tensors="pt"
    )
    is_answer = torch.cat([batch.pop("assistant_masks"), replies.attention_mask], dim=1).bool()
    batch.update({name: torch.cat([batch[name], replies[name]], dim=1) for name in ("input_ids", "attention_mask")})
    batch.update(labels=batch.input_ids.where(is_answer, IGNORED_LABEL), video_pruning_rate=rng.choice((0, 0.7)))
    return batch


def train(model: NemotronH_Nano_VL_V2, processor: NemotronNanoVLV2Processor, rng: Random, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, betas=(0.9, 0.98), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / WARM_UP_STEPS) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    model.train()
    for step in (progress := trange(steps, mininterval=5)):
        loss = model(**training_batch(processor, rng, is_late=step >= steps / 2)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
    model.eval()  # type: ignore[no-untyped-call]


def accuracy(model: NemotronH_Nano_VL_V2, processor: NemotronNanoVLV2Processor, examples: Sequence[Example]) -> float:
    """The share of answers that `generate` gives exactly."""
    right = 0
    for start in range(0, len(examples), 100):
        part = examples[start : start + 100]
        chats = [[question(example, {"type": "image", "image": example.image})] for example in part]
        inputs = processor.apply_chat_template(chats, **AS_INPUTS)
        new_tokens = model.generate(**inputs, max_new_tokens=16)[:, inputs.input_ids.shape[1] :]
        answers = processor.batch_decode(new_tokens, skip_special_tokens=True)  # type: ignore[no-untyped-call]
        right += sum(answer.strip() == example.answer for answer, example in zip(answers, part, strict=True))
    return right / len(examples)


def score(model: NemotronH_Nano_VL_V2, processor: NemotronNanoVLV2Processor, count: int) -> tuple[float, float]:
    """Accuracy on colour and shape questions about unseen scenes, and the same with the images shuffled."""
    rng = Random("held out")  # training is seeded with integers
    examples = [make_examples(rng, 1, topics=("colour", "shape"))[0] for _ in range(count)]
    others = rng.sample(examples, count)
    shuffled = [example._replace(image=other.image) for example, other in zip(examples, others, strict=True)]
    return accuracy(model, processor, examples), accuracy(model, processor, shuffled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=7000)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    rng = Random(args.seed)
    processor = make_processor(rng)
    model = make_model(processor)
    train(model, processor, rng, args.steps)
    with tempfile.TemporaryDirectory() as export:
        model.save_pretrained(export)
        processor.save_pretrained(export)
        # The checkpoint ships inside the package, which already has the code.
        shutil.copytree(export, args.folder, ignore=shutil.ignore_patterns("*.py"), dirs_exist_ok=True)
    print("right on unseen scenes: {:.1%}; with the images shuffled: {:.1%}".format(*score(model, processor, 2000)))


if __name__ == "__main__":
    main()
