"""Parse in transformers' pipeline."""

from support import parse_checkpoints, picture
from support.dictation import dictated
from transformers import pipeline

ANSWER = "<x_0.0><y_0.0>Hello<x_0.5><y_0.1><class_Text>"


def test_boxes_and_classes_come_by_default_and_control_tokens_on_request():
    processor = parse_checkpoints.make_processor()
    pipe = pipeline("image-text-to-text", parse_checkpoints.make_model(), processor=processor, device="cpu")
    chat = [{"role": "user", "content": [{"type": "image", "image": picture(0, 150, 70)}]}]

    def run(**options):
        (output,) = pipe(**options, generate_kwargs=dictated(processor, f"{ANSWER}</s>"))
        return output["generated_text"]

    page = {"images": picture(0, 150, 70), "text": processor.default_prompt}
    assert run(text=chat)[-1] == {"role": "assistant", "content": ANSWER}
    assert run(**page) == processor.default_prompt + ANSWER
    assert run(**page, return_full_text=False, skip_special_tokens=False) == f"{ANSWER}</s>"
