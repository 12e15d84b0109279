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
from typing import Any, NamedTuple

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

Message = dict[str, Any]
Part = dict[str, object]

END_OF_TURN = "<SPECIAL_12>"
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<SPECIAL_10>", "<SPECIAL_11>", END_OF_TURN]
MEDIA_TOKENS = ["<image>", "<img>", "</img>", "<video>"]
TEMPLATE_TEXTS = [
    "System\n",
    "User\n",
    "Assistant\n",
    "<think></think>",
    "This is a video:\nFrame 1 sampled at 0.50 seconds: ",
]
TILE = 48
PATCH = 8
BATCH_SIZE = 32
SCORING_BATCH_SIZE = 100
PEAK_LEARNING_RATE = 1.5e-3
WARM_UP_STEPS = 200
THINKING_SHARE = 0.15
AS_INPUTS: dict[str, Any] = {
    "add_generation_prompt": True,
    "tokenize": True,
    "return_dict": True,
    "return_tensors": "pt",
}


class Chat(NamedTuple):
    messages: list[Message]  # the last is a question
    reply: str


class BatchKind(NamedTuple):
    max_num_tiles: int | None = None  # None is 1 or 4, at random
    scenes: int = 1
    as_video: bool = False
    size: int = BATCH_SIZE


# Shapes are learnt on single tiles, which are cheap. Grids, second images and videos join in late.
SINGLE_TILES = BatchKind(max_num_tiles=1)
LATE_KINDS = (
    *[SINGLE_TILES] * 5,
    BatchKind(max_num_tiles=2),
    *[BatchKind(max_num_tiles=4)] * 2,
    BatchKind(max_num_tiles=6),
    BatchKind(max_num_tiles=12, size=BATCH_SIZE // 2),
    BatchKind(scenes=2),
    BatchKind(as_video=True, size=BATCH_SIZE // 2),
)


def make_tokenizer(rng: Random) -> PreTrainedTokenizerFast:
    """Byte-level, so that any question can be asked, and with a token for each word of the task."""
    corpus = list(TEMPLATE_TEXTS)
    for _ in range(1000):
        example = make_examples(rng, 1)[0]
        corpus += [example.question, example.reasoning, example.answer]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL_TOKENS + MEDIA_TOKENS,
        initial_alphabet=sorted(pre_tokenizers.ByteLevel.alphabet()),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token=END_OF_TURN, unk_token="<unk>", padding_side="left"
    )


def make_processor(rng: Random) -> NemotronNanoVLV2Processor:
    image_processor = NemotronNanoVLV2ImageProcessor(image_size=TILE, patch_size=PATCH, max_num_tiles=4)
    return NemotronNanoVLV2Processor(image_processor, make_tokenizer(rng))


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


def user_message(example: Example, *media: Part, think: bool = False) -> Message:
    text = f"{example.question} /think" if think else example.question
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


def image_part(example: Example) -> Part:
    return {"type": "image", "image": example.image}


def video_part(example: Example, rng: Random) -> Part:
    return {"type": "video", "video": pan(example.image, rng)}


def make_chat(rng: Random, scenes: int, as_video: bool) -> Chat:
    """A few questions on each scene, of which the first brings the scene with it."""
    think = not as_video and rng.random() < THINKING_SHARE
    messages = []
    for _ in range(scenes):
        examples = make_examples(rng, rng.randint(1, 4 - scenes))
        media = [video_part(examples[0], rng) if as_video else image_part(examples[0])]
        for example in examples:
            messages.append(user_message(example, *media, think=think))
            messages.append({"role": "assistant", "content": example.answer})
            media = []
    last = examples[-1]
    reply = f"{last.answer}\n{END_OF_TURN}"
    if think:
        reply = f"{last.reasoning}\n</think>\n\n{reply}"
    return Chat(messages[:-1], reply)


def training_batch(processor: NemotronNanoVLV2Processor, rng: Random, is_late: bool) -> BatchFeature:
    kind = rng.choice(LATE_KINDS) if is_late else SINGLE_TILES
    chats = [make_chat(rng, kind.scenes, kind.as_video) for _ in range(kind.size)]
    batch: BatchFeature = processor.apply_chat_template(
        [chat.messages for chat in chats],
        **AS_INPUTS,
        return_assistant_tokens_mask=True,
        max_num_tiles=kind.max_num_tiles or rng.choice((1, 4)),
        fps=rng.choice((None, 1, 2, 2)),
    )
    reply_texts = [chat.reply for chat in chats]
    replies = processor.tokenizer(reply_texts, padding=True, padding_side="right", return_tensors="pt")
    for name in ("input_ids", "attention_mask"):
        batch[name] = torch.cat([batch[name], replies[name]], dim=1)
    is_answer = torch.cat([batch.pop("assistant_masks"), replies.attention_mask], dim=1).bool()
    batch["labels"] = batch.input_ids.where(is_answer, IGNORED_LABEL)
    batch["video_pruning_rate"] = rng.choice((0, 0.7))
    return batch


def train(model: NemotronH_Nano_VL_V2, processor: NemotronNanoVLV2Processor, rng: Random, steps: int) -> None:
    def warm_up_and_cosine_decay(step: int) -> float:
        warm_up = min(1, (step + 1) / WARM_UP_STEPS)
        return warm_up * (1 + math.cos(math.pi * step / steps)) / 2

    optimizer = torch.optim.AdamW(
        model.parameters(), PEAK_LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.02, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_cosine_decay)
    model.train()
    progress = trange(steps, mininterval=5)
    for step in progress:
        batch = training_batch(processor, rng, is_late=step >= steps / 2)
        loss = model(**batch).loss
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
    for start in range(0, len(examples), SCORING_BATCH_SIZE):
        batch = examples[start : start + SCORING_BATCH_SIZE]
        chats = [[user_message(example, image_part(example))] for example in batch]
        inputs = processor.apply_chat_template(chats, **AS_INPUTS)
        sequences = model.generate(**inputs, max_new_tokens=16)
        new_tokens = sequences[:, inputs.input_ids.shape[1] :]
        answers = processor.batch_decode(new_tokens, skip_special_tokens=True)  # type: ignore[no-untyped-call]
        right += sum(answer.strip() == example.answer for answer, example in zip(answers, batch, strict=True))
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
    right, right_if_shuffled = score(model, processor, 2000)
    print(f"right on unseen scenes: {right:.1%}; with the images shuffled: {right_if_shuffled:.1%}")


if __name__ == "__main__":
    main()
