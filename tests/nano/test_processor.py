import shutil

import pytest
import torch
from support import chat_inputs, clip, picture, says
from tokenizers.processors import TemplateProcessing
from transformers import AutoImageProcessor, AutoProcessor, pipeline

PHOTO = picture(0, 320, 240)  # 4 x 3 tiles and a thumbnail by default


def chat():
    return [{"role": "user", "content": [{"type": "image", "image": PHOTO}, {"type": "text", "text": "Well?"}]}]


def tiles_in(inputs):
    return len(inputs["pixel_values"])


def through_template(processor, **options):
    return processor.apply_chat_template(chat(), tokenize=True, return_dict=True, return_tensors="pt", **options)


WAYS_TO_CALL = {
    "flat": lambda processor, options: processor(PHOTO, "<image>", **options),
    "grouped": lambda processor, options: processor(PHOTO, "<image>", images_kwargs=options),
    "no text": lambda processor, options: processor(PHOTO, **options),
    "image processor": lambda processor, options: processor.image_processor(PHOTO, **options),
    "template": lambda processor, options: through_template(processor, **options),
    "template, grouped": lambda processor, options: through_template(processor, processor_kwargs=options),
}


def test_placeholders_expand_in_order_whether_images_are_nested_or_flat(processor):
    small, wide, prompts = picture(1, 64, 64), picture(2, 128, 64), ["a<image>b<image>", "c", "<image>"]
    nested = processor([[small, wide], [], [small]], prompts, return_tensors="pt")
    one, three = (f"<img>{'<image>' * count}</img>" for count in (4, 12))
    rows = [
        processor.decode(ids[mask.bool()]) for ids, mask in zip(nested.input_ids, nested.attention_mask, strict=True)
    ]
    assert rows == [f"a{one}b{three}", "c", one]
    assert nested.num_patches.tolist() == [1, 3, 1]
    flat = processor([small, wide, small], prompts, return_tensors="pt")
    assert list(flat) == ["input_ids", "attention_mask", "pixel_values", "num_patches"]
    assert all(torch.equal(flat[name], nested[name]) for name in flat)


@pytest.mark.parametrize(
    ("images", "text", "message"),
    [
        ([[PHOTO], [PHOTO]], ["<image><image>", "none"], r"Prompt 0 has 2 <image> placeholder\(s\) but 1 image"),
        ([[PHOTO], None], ["<image>", "<image>"], "Prompt 1 has 1 .* but 0 image"),
        ([PHOTO] * 3, ["<image>", "<image>"], "has 2 .* but 3 image"),
        (None, "<image>", "has 1 .* but 0 image"),
        (PHOTO, "none", "has 0 .* but 1 image"),
        ([[PHOTO]], ["<image>", "none"], "2 prompts but 1 lists"),
    ],
)
def test_a_count_that_differs_is_refused_with_both_numbers(processor, images, text, message):
    with pytest.raises(ValueError, match=message):
        processor(images, text)


def test_truncation_never_cuts_an_image_silently(processor):
    with pytest.raises(ValueError, match="leaves 9 of the 52 image tokens"):
        processor(PHOTO, "<image>", truncation=True, max_length=10)


@pytest.mark.parametrize("call", WAYS_TO_CALL.values(), ids=WAYS_TO_CALL)
def test_the_limit_of_a_call_wins_and_does_not_stick(published, call):
    processor = AutoProcessor.from_pretrained(published, max_num_tiles=1)
    assert [tiles_in(call(processor, {"max_num_tiles": limit})) for limit in (6, None, 48)] == [7, 1, 13]
    assert tiles_in(call(processor, {})) == processor.image_processor.max_num_tiles == 1
    for bad in (0, -1, 2.0, "3", True):
        with pytest.raises(ValueError, match="max_num_tiles must be an integer of 1 or more"):
            call(processor, {"max_num_tiles": bad})
    with pytest.raises(TypeError, match="max_tiles"):
        call(processor, {"max_tiles": 3})


def test_the_limit_for_all_calls(processor, published, tmp_path):
    processor.image_processor.max_num_tiles = 6
    assert tiles_in(processor(PHOTO)) == 7
    processor.max_num_tiles = 20
    processor.save_pretrained(tmp_path)
    assert tiles_in(AutoProcessor.from_pretrained(tmp_path)(picture(0, 500, 400))) == 21
    assert tiles_in(AutoImageProcessor.from_pretrained(tmp_path, max_num_tiles=1)(PHOTO)) == 1
    with pytest.raises(ValueError, match="not 0"):
        processor.max_num_tiles = 0
    with pytest.raises(ValueError, match=r"not 1\.5"):
        AutoProcessor.from_pretrained(published, max_num_tiles=1.5)
    with pytest.raises(TypeError, match="Unknown option: max_tiles"):
        AutoProcessor.from_pretrained(published, max_tiles=3)


def test_the_limit_in_a_pipeline(published):
    pipe, seen = pipeline("image-text-to-text", published, device="cpu"), []
    pipe.model.vision_model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    pipe(text=chat(), max_new_tokens=1, max_num_tiles=6)
    pipe(text=chat(), max_new_tokens=1)
    pipe(text=chat(), max_new_tokens=1, processor_kwargs={"max_num_tiles": 1})
    pipe(PHOTO, "<image>", max_new_tokens=1, max_num_tiles=4)
    pipe(text=[chat(), chat()], max_new_tokens=1, max_num_tiles=1, batch_size=2)
    assert seen == [7, 13, 1, 5, 2]
    with pytest.raises(TypeError, match="max_tiles"):
        pipe(text=chat(), max_tiles=6)


def test_videos_in_a_pipeline(published, model, processor):
    chats = [[says("user", {"type": "video", "video": clip(count, 9, 9, count)}, "Well?")] for count in (2, 5)]
    options, pipe = (
        {"max_new_tokens": 4, "video_pruning_rate": 0.5},
        pipeline("image-text-to-text", published, device="cpu"),
    )
    answers = pipe(text=chats, fps=1, generate_kwargs=options, return_full_text=False)
    for (answer,), messages in zip(answers, chats, strict=True):
        tokens = model.generate(**chat_inputs(processor, messages, fps=1), **options)[0, -4:]
        assert answer["generated_text"] == processor.decode(tokens)
    with pytest.raises(ValueError, match="batch_size=1"):
        pipe(text=chats, batch_size=2)


def test_a_prompt_gets_one_bos_unless_the_caller_asks_otherwise(processor):
    processor.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    assert [ids.count(1) for ids in processor(text=["<s>a", "a"]).input_ids] == [1, 1]
    assert through_template(processor).input_ids.eq(1).sum() == 1
    assert processor(text="<s>a", add_special_tokens=True).input_ids[0][:2] == [1, 1]


def test_a_published_template_is_replaced_and_a_users_own_is_kept(processor, published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "theirs")
    (folder / "chat_template.jinja").write_text("theirs")
    loaded = AutoProcessor.from_pretrained(folder)
    assert loaded.chat_template == loaded.tokenizer.chat_template == processor.chat_template != "theirs"

    AutoProcessor.from_pretrained(folder, chat_template="{{ greeting }}").save_pretrained(tmp_path / "mine")
    assert AutoProcessor.from_pretrained(tmp_path / "mine").apply_chat_template(chat(), greeting="hi") == "hi"
