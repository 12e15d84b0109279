"""Omni's media on a GPU. A rented machine may have none of the libraries that Omni's other tests import."""

import pytest
from support import chat_inputs, clip, picture, says
from support.omni_checkpoints import sound


@pytest.mark.filterwarnings("ignore:.*experts have to run in torch")
def test_a_gpu_takes_media_from_the_host_and_gives_the_cpus_tokens(model, own_model, processor, cuda):
    image = {"type": "image", "image": picture(0, 90, 50)}
    video = {"type": "video", "video": clip(0, 96, 54, 6)}
    audio = {"type": "audio", "audio": sound(0, 5000)}
    inputs = chat_inputs(processor, [says("user", image, video, audio, "a b a b")])
    want = model.generate(**inputs, max_new_tokens=4).tolist()
    on_gpu = own_model.cuda()
    on_gpu.config.mamba_backend = "torch"
    text = {name: inputs[name].cuda() for name in ("input_ids", "attention_mask")}
    assert on_gpu.generate(**{**inputs, **text}, max_new_tokens=4).tolist() == want
