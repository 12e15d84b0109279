"""Pruning and later turns, held to a row that is cut down by hand and run alone, without a cache."""

import copy
import random

import pytest
import torch
import transformers
from packaging.version import Version
from support import assert_close, clip, count_calls, picture
from transformers import AutoModelForCausalLM, GenerationConfig, StoppingCriteria

from nemotron_h_vl import NemotronH_Nano_VL_V2_Config, NemotronHCache
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.layers.pruning import measure_change, select_tokens

WITH_LOGITS = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
PAD = 0
CHUNKS_AFTER_CACHE = Version(transformers.__version__) >= Version("5.27")


def plain_selection(video, rate):
    """The published rule, in plain Python. `video` is (frames, tokens, size)."""
    frames, tokens, _ = video.shape
    scores = [255.0] * tokens
    for before, after in zip(video.flatten(0, 1), video[1:].flatten(0, 1), strict=False):
        scores.append(1 - float(before @ after / (before.norm() * after.norm())))
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: max(tokens, int(len(scores) * (1 - rate)))]
    return [index in best for index in range(frames * tokens)]


@torch.no_grad()
def solo_logits(model, processor, ids, images, videos, rate):
    """The logits of the positions that survive."""
    tiles = iter(model.extract_feature(processor(images).pixel_values).flatten(0, 1) if images else ())
    features = [model.extract_feature(processor(videos=video).pixel_values_videos) for video in videos]
    frames = (
        pair for video in features for pair in zip(video.flatten(0, 1), plain_selection(video, rate), strict=True)
    )
    embeds = []
    for token in ids:
        embedding, is_kept = model.get_input_embeddings().weight[token], True
        if token == processor.image_token_id:
            embedding = next(tiles)
        elif token == processor.video_token_id:
            embedding, is_kept = next(frames)
        embeds += [embedding] * is_kept
    return model.language_model(inputs_embeds=torch.stack(embeds)[None], use_cache=False).logits[0]


class EndsAfter(StoppingCriteria):
    def __init__(self, lengths):
        self.lengths = torch.tensor(lengths)

    def __call__(self, input_ids, scores):
        return (input_ids.shape[1] >= self.lengths).to(input_ids.device)


def random_turn(rng):
    kinds = rng.choices(["<image>", "<video>", "text"], k=rng.randint(0, 3))
    images = [picture(rng.randrange(99), rng.choice((64, 128)), 64) for _ in range(kinds.count("<image>"))]
    videos = [clip(rng.randrange(99), 40, 30, rng.randint(1, 4)) for _ in range(kinds.count("<video>"))]
    return images, " ".join(kinds) + "?" * rng.randint(1, 9), videos


@pytest.mark.parametrize(
    ("seed", "device"),
    [*((seed, "cpu") for seed in range(24)), *(pytest.param(seed, "cuda", marks=pytest.mark.gpu) for seed in range(8))],
)
def test_each_row_of_any_mix_equals_its_solo_uncached_run(model, processor, seed, device):
    rng, fast = random.Random(seed), copy.deepcopy(model).to(device)
    rows, rate = rng.randint(1, 3), rng.choice((0, 0.3, 0.5, 0.75, 0.99))
    ids = mask = torch.zeros(rows, 0, dtype=torch.long)
    unmasked, images, videos = ([[] for _ in range(rows)] for _ in range(3))
    cache = NemotronHCache(model.config)
    for _ in range(rng.randint(2, 3)):
        turn_images, prompts, turn_videos = zip(*(random_turn(rng) for _ in range(rows)), strict=True)
        side = rng.choice(("left", "right"))
        new = processor(turn_images, prompts, turn_videos, padding_side=side, return_tensors="pt")
        for row in range(rows):
            unmasked[row] += new.input_ids[row][new.attention_mask[row].bool()].tolist()
            images[row] += turn_images[row]
            videos[row] += turn_videos[row]
        ids, mask = torch.cat([ids, new.pop("input_ids")], 1), torch.cat([mask, new.pop("attention_mask")], 1)
        if rng.random() < 0.5 and any(images + videos):
            new = processor(images, videos=videos, return_tensors="pt")

        counts = [rng.randint(1, 4) for _ in range(rows)]
        output = fast.generate(
            ids.to(device),
            attention_mask=mask.to(device),
            **new.to(device),
            **WITH_LOGITS,
            cache=cache,
            video_pruning_rate=rate,
            prefill_chunk_size=rng.choice(
                (None, None, 5 if CHUNKS_AFTER_CACHE or not cache.get_seq_length() else None)
            ),
            stopping_criteria=[EndsAfter([ids.shape[1] + count for count in counts])],
            pad_token_id=PAD,
            suppress_tokens=list(range(10)),
        )
        assert torch.equal(output.sequences[:, : ids.shape[1]].cpu(), ids)
        answers, ids = output.sequences[:, ids.shape[1] :].cpu(), output.sequences.cpu()
        # Whether or not the caller masks the padding after an answer.
        mask = torch.cat([mask, (answers != PAD) | (rng.random() < 0.5)], 1)
        for row, count in enumerate(counts):
            unmasked[row] += answers[row, :count].tolist()
            want = solo_logits(model, processor, unmasked[row][:-1], images[row], videos[row], rate)[-count:]
            assert_close(torch.stack(output.logits)[:count, row], want)


@pytest.mark.parametrize(("rate", "count"), [(0.75, 512), (0.7, 614), (0.99, 256), (0, 2048)])
def test_the_published_counts_and_ties_go_to_earlier_tokens(rate, count):
    assert select_tokens(measure_change(torch.ones(8, 256, 4, dtype=torch.bfloat16)), rate).flatten().tolist() == [
        index < count for index in range(2048)
    ]


@pytest.fixture
def inputs(processor):
    """Two videos with an image after them, and a shorter row."""
    videos = [[clip(1, 40, 30, 5), clip(2, 40, 30, 3)], [clip(3, 40, 30, 4)]]
    return processor([[picture(4, 64, 64)], []], ["<video><video><image>?", "<video>!"], videos, return_tensors="pt")


def test_the_rate_of_the_config_the_model_and_the_call_and_what_the_stack_sees(published, processor):
    model = AutoModelForCausalLM.from_pretrained(published, video_pruning_rate=0.25)
    inputs = processor(text="<video>", videos=clip(0, 40, 30, 8), return_tensors="pt")
    seen = count_calls(model.language_model.backbone.layers[0], lambda x: inputs.input_ids.shape[1] - x.shape[1])
    model.generate(**inputs, max_new_tokens=1)
    model.video_pruning_rate = 0.5
    for options in ({}, {"video_pruning_rate": 0}, {"video_pruning_rate": 0.75}, {}):
        model.generate(**inputs, **options, max_new_tokens=1)
    model(**inputs)
    model.base_model(**inputs)
    model.train()(**inputs)
    model(**inputs, video_pruning_rate=0.25)
    assert seen == [8, 16, 0, 24, 16, 16, 16, 0, 8]


def test_the_rate_may_come_from_a_generation_config(model, processor):
    inputs = processor(text="<video>", videos=clip(0, 40, 30, 8), return_tensors="pt")
    dropped = count_calls(model.language_model.backbone.layers[0], lambda x: inputs.input_ids.shape[1] - x.shape[1])
    model.generation_config.video_pruning_rate = 0.25
    given = GenerationConfig(video_pruning_rate=0, max_new_tokens=1)
    model.generate(**inputs, max_new_tokens=1)
    model.generate(**inputs, generation_config=given)
    model.generate(**inputs, generation_config=given, video_pruning_rate=0.5)
    assert dropped == [8, 0, 16]


@pytest.mark.parametrize("rate", [-0.1, 1, 1.5, float("nan"), "0.5", True])
def test_a_rate_outside_its_range_is_refused_everywhere(published, model, inputs, rate):
    for attempt in (
        lambda: NemotronH_Nano_VL_V2_Config(video_pruning_rate=rate),
        lambda: AutoModelForCausalLM.from_pretrained(published, video_pruning_rate=rate),
        lambda: setattr(model, "video_pruning_rate", rate),
        lambda: model.generate(**inputs, video_pruning_rate=rate),
        lambda: model(**inputs, video_pruning_rate=rate),
    ):
        with pytest.raises(ValueError, match="video_pruning_rate must be"):
            attempt()


def test_forward_gives_a_row_for_each_position_and_the_loss_skips_pruned_ones(model, processor):
    video = clip(0, 40, 30, 6)
    inputs = processor(text="<video> and an answer", videos=video, return_tensors="pt")
    ids = inputs.input_ids
    output = model(**inputs, labels=ids.where(torch.arange(ids.shape[1], 0, -1) <= 5, -100))
    want = solo_logits(model, processor, ids[0].tolist(), [], [video], 0.7)
    assert output.logits.shape[:2] == ids.shape
    assert_close(output.loss, torch.nn.functional.cross_entropy(want[-6:-1], ids[0, -5:]))


def test_published_scripts_pass_no_frame_counts(model, processor, inputs):
    one_each = processor(text=["<video>", "", "<video>"], videos=[clip(1, 9, 9, 12), clip(2, 9, 9, 3)], padding=True)
    one_each = {name: torch.as_tensor(value) for name, value in one_each.items()}
    want = model(**one_each).logits
    del one_each["video_num_frames"], inputs["video_num_frames"]
    assert torch.equal(model(**one_each).logits, want)
    with pytest.raises(ValueError, match="Row 0 seems to hold several videos"):
        model.generate(**inputs)
    with pytest.raises(ValueError, match="48 video tokens, but the 11 frames"):
        model.generate(**inputs | {"pixel_values_videos": inputs.pixel_values_videos[1:]})


@pytest.mark.parametrize("use_cache", [True, False])
def test_beams_on_a_pruned_batch_equal_beams_on_embeddings_cut_by_hand(model, processor, inputs, use_cache):
    options = {"num_beams": 3, "output_scores": True, **WITH_LOGITS}
    got = model.generate(**inputs, **options, use_cache=use_cache)
    cut = []
    model.language_model.backbone.layers[0].register_forward_pre_hook(lambda _, args: cut.append(args[0]))
    rows = [([picture(4, 64, 64)], [clip(1, 40, 30, 5), clip(2, 40, 30, 3)]), ([], [clip(3, 40, 30, 4)])]
    for row, media in enumerate(rows):
        solo_logits(model, processor, inputs.input_ids[row][inputs.attention_mask[row].bool()].tolist(), *media, 0.7)
        want = model.language_model.generate(inputs_embeds=cut[-1], **options)
        assert torch.equal(got.sequences[row, -4:], want.sequences[0])
        assert_close(got.sequences_scores[row], want.sequences_scores[0])


def second_turn(processor, inputs, sequences, text="More?"):
    copies = len(sequences) // len(inputs.input_ids)
    ids = torch.cat([sequences, torch.tensor([processor.tokenizer.encode(text)] * len(sequences))], dim=1)
    mask = torch.ones_like(ids)
    mask[:, : inputs.input_ids.shape[1]] = inputs.attention_mask.repeat_interleave(copies, dim=0)
    return {**inputs, "input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("second", [{}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("first", [{}, {"num_beams": 2}], ids=str)
def test_beams_in_either_turn(model, processor, inputs, first, second):
    turn = model.generate(**inputs, **WITH_LOGITS, **first)
    whole = second_turn(processor, inputs, turn.sequences) | WITH_LOGITS | second
    got, want = model.generate(**whole, cache=turn[CACHE_NAME]), model.generate(**whole)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))


@pytest.mark.skipif(not transformers.__version__.startswith("5.17."), reason="a fault of transformers 5.17")
def test_chunks_after_a_cache_are_refused_where_transformers_gets_them_wrong(model, processor, inputs):
    turn = model.generate(**inputs, **WITH_LOGITS)
    with pytest.raises(ValueError, match="prefill_chunk_size"):
        model.generate(**second_turn(processor, inputs, turn.sequences), cache=turn[CACHE_NAME], prefill_chunk_size=3)


def test_a_copied_cache_serves_several_questions_and_only_new_positions_are_computed(model, processor, inputs):
    turn = model.generate(**inputs, **WITH_LOGITS)
    questions = [second_turn(processor, inputs, turn.sequences, text) | WITH_LOGITS for text in ("One?", "Another?")]
    wanted = [torch.stack(model.generate(**question).logits) for question in questions]
    encoder, stack = (
        count_calls(model.vision_model),
        count_calls(model.language_model.backbone.layers[0], lambda x: x.shape[1]),
    )
    for question, want in zip(questions, wanted, strict=True):
        assert_close(torch.stack(model.generate(**question, cache=copy.deepcopy(turn[CACHE_NAME])).logits), want)
    assert (encoder, stack) == ([], [5, 1, 1, 1, 9, 1, 1, 1])


def test_a_cache_that_ends_anywhere_runs_the_vision_encoder_only_for_what_it_lacks(model, processor):
    inputs = processor(
        [picture(0, 128, 64)], "<image><video><video>?", [clip(1, 9, 9, 2), clip(2, 9, 9, 3)], return_tensors="pt"
    )
    fed = {}
    hook = model.language_model.register_forward_pre_hook(
        lambda _, __, named: None if fed else fed.update(named), with_kwargs=True
    )
    want = model.generate(**inputs, **WITH_LOGITS).logits
    hook.remove()
    encoder, totals = count_calls(model.vision_model), []
    for end in range(1, inputs.input_ids.shape[1], 3):
        with torch.no_grad():
            cache = model(inputs_embeds=fed["inputs_embeds"][:, :end], attention_mask=fed["_layout"].unmasked[:, :end])[
                CACHE_NAME
            ]
        encoder.clear()
        assert_close(model.generate(**inputs, **WITH_LOGITS, cache=cache).logits[-1], want[-1])
        totals.append(sum(encoder))
    assert list(dict.fromkeys(totals)) == [8, 7, 6, 5, 3, 0]
