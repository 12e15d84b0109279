"""The keywords and methods that libraries expect of any model of transformers."""

import copy
import pickle

import pytest
import torch
from support import ROOT, assert_close, chat_inputs, clip, picture, says
from transformers import AutoModelForMultimodalLM, AutoProcessor, AutoTokenizer, BatchFeature, pipeline

from nemotron_h_vl import demo

PHOTO = picture(0, 128, 64)
CHAT = [says("user", {"type": "image", "image": PHOTO}, "Well?")]
RELEASE = ROOT / "tests" / "data" / "release_0_1"
WAYS_TO_CALL = {
    "processor": lambda processor, options: processor(PHOTO, "<image>", return_tensors="pt", **options),
    "template": lambda processor, options: chat_inputs(processor, CHAT, **options),
    "image processor": lambda processor, options: processor.image_processor(PHOTO, return_tensors="pt", **options),
}
IDLE = {
    "audios": [[]],
    "audio": None,
    "load_audio_from_video": False,
    "crop_to_patches": True,
    "return_metadata": False,
}
REQUESTS = {"audios": ["a.wav"], "load_audio_from_video": True, "crop_to_patches": False, "return_metadata": True}


@pytest.mark.parametrize("call", WAYS_TO_CALL.values(), ids=WAYS_TO_CALL)
def test_a_foreign_keyword_is_accepted_only_if_it_asks_for_nothing(processor, call):
    torch.testing.assert_close(dict(call(processor, IDLE)), dict(call(processor, {})), rtol=0, atol=0)
    for name, value in REQUESTS.items():
        with pytest.raises(ValueError, match=f"{name} can only be"):
            call(processor, {name: value})
    with pytest.raises(TypeError, match="audioz"):
        call(processor, {"audioz": []})


def test_parse_takes_the_same_keywords_but_has_no_tiles():
    processor = AutoProcessor.from_pretrained(RELEASE / "parse")
    assert processor(PHOTO, "a", audios=[]).input_ids == processor(PHOTO, "a").input_ids
    with pytest.raises(TypeError, match="crop_to_patches"):
        processor(PHOTO, crop_to_patches=True)


def test_num_patches_is_listed_in_the_output_and_readable_in_a_trainers_copy(processor):
    inputs = chat_inputs(processor, CHAT)
    for listing in (inputs, inputs.to("cpu"), inputs.copy(), copy.deepcopy(inputs), inputs | {}, {} | inputs):
        assert dict(listing)["num_patches"].tolist() == [3]
    assert type(pickle.loads(pickle.dumps(inputs))) is BatchFeature
    rebuilt = type(inputs)(dict(inputs)).to("cpu")
    assert list(rebuilt) == ["input_ids", "attention_mask", "pixel_values"]
    assert len(rebuilt) == 3
    assert rebuilt.pop("num_patches").tolist() == [3]


@pytest.mark.parametrize("name", ["nano", "parse"])
def test_the_multimodal_auto_class_loads_both_models_and_is_saved(name):
    model = AutoModelForMultimodalLM.from_pretrained(RELEASE / name)
    assert type(model).__name__ == model.config.architectures[0]
    assert model.config.auto_map["AutoModelForMultimodalLM"] == model.config.auto_map["AutoModel"]


def test_features_put_in_by_hand_give_the_logits_of_the_pixels(model, processor):
    inputs = processor(PHOTO, "a<image>b<video>c", clip(0, 9, 9, 2), return_tensors="pt")
    model.tiles_per_call = 2
    images = model.get_image_features(inputs.pixel_values, return_dict=True)
    _, frames = model.get_video_features(inputs.pixel_values_videos, return_dict=False)
    embeds = model.get_input_embeddings()(inputs.input_ids)
    embeds[inputs.input_ids == model.config.image_token_id] = images.pooler_output.flatten(0, 1)
    embeds[inputs.input_ids == model.config.video_token_id] = frames.flatten(0, 1)
    assert_close(model(inputs_embeds=embeds).logits, model(**inputs, video_pruning_rate=0).logits)
    assert_close(images.last_hidden_state, model.vision_model(inputs.pixel_values).features)


@pytest.mark.parametrize("messages", [CHAT, [says("user", "Well?")]], ids=["image", "text"])
def test_sampled_placeholders_are_scored_as_they_were_decoded(model, processor, messages):
    inputs = chat_inputs(processor, [messages, messages])
    image, video = processor.image_token_id, processor.video_token_id
    sampled = torch.tensor([[20, video, 21, image, image], [image, image, 22, video, image]])
    cache = model(**inputs, use_cache=True).past_key_values
    decoded = [model(token, past_key_values=cache).logits for token in sampled.split(1, dim=1)]
    with pytest.warns(UserWarning, match="read as text"):
        scored = model(torch.cat([inputs.input_ids, sampled], dim=1), pixel_values=inputs.get("pixel_values")).logits
    assert_close(scored[:, -5:], torch.cat(decoded, dim=1))


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "</TOOLCALL>"}}}


@pytest.mark.parametrize(
    "message",
    [
        {"content": "A <think> tag."},
        {"content": "Two.", "reasoning_content": "One and one."},
        {"content": "Adding.", "reasoning_content": "Hm.", "tool_calls": [CALL, CALL]},
        {"tool_calls": [CALL]},
        {"content": '<TOOLCALL>[{"name": "cut of'},
    ],
)
def test_parse_response_undoes_the_template(processor, message):
    message = {"role": "assistant", **message}
    question = [says("user", "Well?")]
    thinks = "reasoning_content" in message
    prompt = processor.apply_chat_template(question, add_generation_prompt=True, enable_thinking=thinks)
    written = processor.apply_chat_template([*question, message], for_training=True).removeprefix(prompt)
    tokenizer = processor.tokenizer
    assert tokenizer.parse_response(tokenizer.encode(written.rstrip()), prefix=tokenizer.encode(prompt)) == message


def test_a_call_without_a_key_is_parsed(processor):
    parsed = processor.tokenizer.parse_response('<TOOLCALL>[{"name": "nap"}, {}]</TOOLCALL>', prefix="")
    assert [call["function"]["name"] for call in parsed["tool_calls"]] == ["nap", ""]


def test_the_response_template_puts_no_special_token_into_a_pipelines_text(tmp_path):
    processor = AutoProcessor.from_pretrained(demo.CHECKPOINT)
    by_name = pipeline("image-text-to-text", demo.CHECKPOINT, device="cpu")
    by_object = pipeline("image-text-to-text", by_name.model, processor=processor, device="cpu")
    scene = {"type": "image", "image": str(demo.SCENE)}
    chats = [[says("user", scene, text)] for text in ("What colour is the circle?", "What is in the picture?")]
    options = {"text": chats, "batch_size": 2, "max_new_tokens": 20, "return_full_text": False}
    want = [answer[0]["generated_text"] for answer in by_name(**options)]
    assert [answer[0]["generated_text"] for answer in by_object(**options)] == want
    assert all(text.endswith(".\n") for text in want)
    processor.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).response_template is None
    assert processor.tokenizer.response_template
