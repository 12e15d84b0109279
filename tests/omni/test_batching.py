"""Whatever the batch, the cache or the mode, each row gets the logits that it has alone and uncached."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, clip, count_calls, picture
from support.omni_checkpoints import sound

from nemotron_h_vl.multimodal import embedding
from nemotron_h_vl.omni import modeling_nemotron_omni

SECOND = 16_000
ROWS = [
    {"text": "a <so_embedding> even seconds", "audio": [sound(1, 2 * SECOND)]},
    {"text": "<so_embedding><image> b", "audio": [sound(2, 3 * SECOND + 77)], "images": [picture(1, 90, 40)]},
    {"text": "only text"},
    {"text": "<video> and <image>.", "videos": [clip(2, 96, 54, 6)], "images": [picture(2, 40, 130)]},
    {
        "text": "<image><video><video>?",
        "videos": [clip(3, 40, 60, 3), clip(4, 64, 64, 1)],
        "images": [picture(3, 96, 64)],
    },
    {"text": "12 ms <so_embedding>", "audio": [sound(3, 192)]},
]
SCORED = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def encode(processor, rows, **options):
    media = {kind: [row.get(kind, []) for row in rows] for kind in ("images", "videos", "audio")}
    return processor(text=[row["text"] for row in rows], **media, return_tensors="pt", **options)


def alone(model, processor, row, continuation=(), **options):
    inputs = encode(processor, [row])
    inputs["input_ids"] = torch.cat([inputs.input_ids, torch.tensor([continuation], dtype=torch.long)], dim=1)
    del inputs["attention_mask"]
    return model(**inputs, use_cache=False, **options).logits[0]


@pytest.fixture(scope="module")
def expected(loaded):
    with torch.no_grad():
        return [alone(*loaded, row) for row in ROWS]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(model, processor, expected, side):
    inputs = encode(processor, ROWS, padding_side=side)
    for logits, mask, want in zip(model(**inputs).logits, inputs.attention_mask, expected, strict=True):
        assert_close(logits[mask.bool()], want)


def test_packed_rows_do_not_see_each_other(model, processor, expected):
    inputs = encode(processor, ROWS)
    mask = inputs.pop("attention_mask").bool()
    inputs["input_ids"] = inputs.input_ids[mask][None]
    positions = torch.cat([torch.arange(length) for length in mask.sum(dim=1)])[None]
    assert_close(model(**inputs, position_ids=positions).logits[0], torch.cat(expected))


def test_a_batch_generates_as_its_rows_alone(model, processor):
    inputs = encode(processor, ROWS)
    output = model.generate(**inputs, max_new_tokens=3, **SCORED)
    for row, tokens, logits in zip(ROWS, output.sequences, torch.stack(output.logits, dim=1), strict=True):
        assert_close(logits, alone(model, processor, row, tokens[-3:-1].tolist())[-3:])


@pytest.mark.parametrize("search", [{"num_beams": 2}, {"do_sample": True}], ids=["beams", "sampling"])
def test_each_return_sequence_hears_its_own_sound(model, processor, search):
    torch.manual_seed(0)
    options = SCORED | search | {"num_return_sequences": 2, "max_new_tokens": 3}
    output = model.generate(**encode(processor, ROWS[:2]), **options)
    for index, tokens in enumerate(output.sequences):
        want = alone(model, processor, ROWS[index // 2], tokens[-3:-1].tolist())[-3:]
        sources = output.beam_indices[index] if "num_beams" in search else [index] * 3
        assert_close(torch.stack([step[row] for step, row in zip(output.logits, sources, strict=True)]), want)


def test_a_long_sound_is_its_clips_of_30_seconds(model, processor):
    samples = sound(4, 31 * SECOND)
    whole = processor(audio=samples)
    assert whole.audio_num_frames.tolist() == [3000, 100]
    clips = [processor(audio=part) for part in np.split(samples, [30 * SECOND])]
    assert_close(
        model.extract_audio_feature(**whole), torch.cat([model.extract_audio_feature(**each) for each in clips])
    )


def test_training_mode_moves_no_statistics(own_model, processor, expected):
    own_model.train()
    inputs = encode(processor, ROWS[:2])
    for _ in range(2):
        assert_close(own_model(**inputs).logits[0, -1], expected[0][-1])
    assert_close(alone(own_model.eval(), processor, ROWS[1]), expected[1])


@pytest.mark.parametrize("passes_old_media", [True, False])
def test_a_second_turn_follows_a_pruned_video(model, processor, passes_old_media):
    first = model.generate(**encode(processor, [ROWS[3]]), max_new_tokens=2, **SCORED)
    added = encode(processor, [ROWS[1]])
    ids = torch.cat([first.sequences, added.input_ids], dim=1)
    both = encode(processor, [ROWS[3], ROWS[1]])
    media = {name: value for name, value in both.items() if name not in ("input_ids", "attention_mask")}
    given = media if passes_old_media else {name: added[name] for name in media}
    second = model.generate(ids, **given, past_key_values=first.past_key_values, max_new_tokens=2, **SCORED)
    want = model(second.sequences[:, :-1], **media, use_cache=False).logits[0, -2:]
    assert_close(torch.cat(second.logits), want)


def test_stereo_is_the_mean_of_its_channels(model, processor):
    channels = np.stack([sound(5, 4000), sound(6, 4000)])
    want = alone(model, processor, {"text": "<so_embedding>", "audio": [channels.mean(axis=0)]})
    for stereo in (channels, channels.T, torch.from_numpy(channels)):
        assert_close(alone(model, processor, {"text": "<so_embedding>", "audio": [stereo]}), want)


def by_hand(model, processor, row, rate):
    """The embeddings of one row with one video, pruned as the paper says, and the ids of the positions that remain."""
    inputs = encode(processor, [row])
    ids = inputs.input_ids[0]
    embeds = model.get_input_embeddings()(ids)
    features, kept = [], []
    for grid, pixels in zip(
        inputs.image_grid_thw, inputs.pixel_values.split(inputs.image_grid_thw.prod(1).tolist()), strict=True
    ):
        items = model.extract_feature(pixels, grid[None]).unflatten(0, (max(grid[0] // 2, 1), -1))
        change = F.pad(1 - F.cosine_similarity(items[1:], items[:-1], dim=-1), (0, 0, 1, 0), value=9).flatten()
        count = max(items.shape[1], int(len(change) * (1 - rate)))
        features.append(items.flatten(0, 1))
        kept.append(change >= change.topk(count).values[-1])
    is_visual = ids == processor.image_token_id
    embeds[is_visual] = torch.cat(features)
    remains = (~is_visual).masked_scatter(is_visual, torch.cat(kept))
    return embeds[remains][None], ids[remains][None]


def test_pruning_spares_an_image_beside_a_video_and_labels_follow_it(model, processor):
    embeds, ids = by_hand(model, processor, ROWS[3], 0.5)
    inputs = encode(processor, [ROWS[3]])
    assert ids.shape[1] == inputs.input_ids.shape[1] - 9
    want = model(inputs_embeds=embeds, labels=ids.where(ids != processor.image_token_id, -100))
    labels = inputs.input_ids.where(inputs.input_ids != processor.image_token_id, -100)
    got = model(**inputs, labels=labels, video_pruning_rate=0.5)
    assert_close(got.logits[0, -1], want.logits[0, -1])
    assert_close(got.loss, want.loss)


def test_the_encoders_work_in_bounded_calls(own_model, processor, expected):
    own_model.items_per_call = 2
    own_model.patches_per_call = 30
    seen = count_calls(own_model.vision_model)
    heard = count_calls(own_model.sound_encoder)
    logits = own_model(**encode(processor, ROWS)).logits
    assert_close(logits[:, -1], torch.stack([want[-1] for want in expected]))
    assert (set(seen), heard) == ({1}, [2, 1])


@pytest.mark.parametrize("rows", [slice(None), slice(2, 3)], ids=["media", "text"])
def test_in_several_processes_each_encoder_runs_once_and_every_weight_gets_a_gradient(
    own_model, processor, expected, monkeypatch, rows
):
    for module in (embedding, modeling_nemotron_omni):
        monkeypatch.setattr(module, "is_distributed", lambda *_: True)
    own_model.items_per_call = 1
    calls = [count_calls(own_model.vision_model), count_calls(own_model.sound_encoder)]
    with torch.enable_grad():
        logits = own_model(**encode(processor, ROWS[rows])).logits[:, -1]
        logits.sum().backward()
    assert_close(logits, torch.stack([want[-1] for want in expected[rows]]))
    assert [len(each) for each in calls] == [1, 1]
    unreached = [name for name, weight in own_model.named_parameters() if weight.grad is None]
    assert [name for name in unreached if not name.startswith("language_model.")] == []


def test_a_long_screenshot_gets_the_positions_of_the_cropped_square(model):
    generator = model.vision_model.radio_model["model"].patch_generator
    table = generator.pos_embed[0].T.reshape(1, -1, 10, 10)
    for rows, columns in [(2, 70), (34, 4), (6, 6)]:
        square = F.interpolate(table, max(rows, columns), mode="bilinear")
        assert_close(generator._positions(rows, columns), square[0, :, :rows, :columns].flatten(1).T, 1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_grid_thw": None}, r"By image_grid_thw, pixel_values must be floats of shape \(0, 768\)"),
        ({"image_grid_thw": torch.tensor([[3, 2, 4]])}, "1 frame or an even number"),
        ({"audio_num_frames": torch.tensor([7])}, r"input_features must be floats of shape \(7, 128\)"),
        ({"input_features": None, "audio_num_frames": None}, "38 sound tokens, but the 0 clips"),
    ],
)
def test_media_that_do_not_fit_the_ids_are_refused(model, processor, change, message):
    with pytest.raises(ValueError, match=message):
        model(**encode(processor, [ROWS[1]]) | change)
