"""Prompt lookup and assistant models give greedy's tokens, whichever drafts are accepted."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICES, assert_close, chat_inputs, checkpoints, clip, count_calls, picture, says, text_ids

from nemotron_h_vl import NemotronHCache, demo
from nemotron_h_vl.hf.compat import CACHE_NAME

NEW = 40
WITH_LOGITS = {"max_new_tokens": NEW, "output_logits": True, "return_dict_in_generate": True}
# Among few tokens, pairs repeat by themselves, and lookup finds both good and bad drafts.
FEW_TOKENS = {"suppress_tokens": [token for token in range(266) if not 40 <= token < 43]}


def blurred(noise):
    """The test model with noisy weights: an assistant that is often right."""
    torch.manual_seed(0)
    assistant = checkpoints.make_model()
    for parameter in assistant.language_model.parameters():
        parameter.data *= 1 + noise * torch.randn_like(parameter)
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    return assistant


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=266, **sizes)).eval()


def drafting(kind, device="cpu"):
    if kind == "lookup":
        return {"prompt_lookup_num_tokens": 4, **FEW_TOKENS}
    if kind == "llama":
        return {"assistant_model": llama().to(device), **FEW_TOKENS}
    return {"assistant_model": blurred(0.05).to(device)}


def plain(options):
    return {
        name: value for name, value in options.items() if name not in ("assistant_model", "prompt_lookup_num_tokens")
    }


def prompt(processor, kind):
    if kind == "image":
        return processor([picture(1, 130, 60)], "Look: <image>?", return_tensors="pt")
    if kind == "pruned video":
        return {
            **processor(text="<video>?", videos=[clip(1, 64, 64, 6)], return_tensors="pt"),
            "video_pruning_rate": 0.5,
        }
    ids = text_ids(1, 1 if kind == "one token" else 30)
    mask = torch.ones_like(ids)
    if kind == "padded":
        mask[:, :3] = mask[:, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafter", ["lookup", "hybrid", "llama"])
@pytest.mark.parametrize("kind", ["text", "one token", "padded", "image", "pruned video"])
def test_speculative_decoding_give_the_tokens_logits_and_cache_of_greedy(model, processor, kind, drafter, device):
    inputs = transformers.BatchFeature(dict(prompt(processor, kind))).to(device)
    options = WITH_LOGITS | drafting(drafter, device) | {"min_new_tokens": NEW}
    want = model.to(device).generate(**inputs, **plain(options))
    fed = count_calls(model.language_model.lm_head, lambda hidden: hidden.shape[1])
    got = model.generate(**inputs, **options)
    assert torch.equal(got.sequences, want.sequences)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))
    assert sum(fed) > NEW + 1  # some drafts were rejected
    assert len(fed) < NEW or drafter == "llama"  # and some accepted

    # A masked position repeats the cache's last output.
    more, mask = text_ids(1, 2).to(device), F.pad(torch.zeros_like(got.sequences), (0, 1), value=1)
    assert_close(*(model(more, mask, cache=each[CACHE_NAME]).logits for each in (got, want)))


def test_lookup_does_not_copy_the_tokens_of_an_image():
    model = transformers.AutoModel.from_pretrained(demo.CHECKPOINT)
    question = says("user", {"type": "image", "image": demo.SCENE}, "What is in the picture?")
    inputs = chat_inputs(transformers.AutoProcessor.from_pretrained(demo.CHECKPOINT), [question])
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=20, prompt_lookup_num_tokens=n) for n in (None, 10)))


@pytest.mark.parametrize("drafter", ["lookup", "hybrid"])
def test_the_model_may_write_an_image_token(model, processor, drafter):
    def write_every_third(ids, scores):
        token = processor.image_token_id if ids.shape[1] % 3 == 0 else 40
        return scores.index_fill(1, torch.tensor(token), 1e4)

    options = drafting(drafter) | {"logits_processor": [write_every_third]}
    inputs = prompt(processor, "image")
    want = model.generate(**inputs, **plain(options), max_new_tokens=NEW)
    assert processor.image_token_id in want[0, -NEW:-1]
    assert torch.equal(model.generate(**inputs, **options, max_new_tokens=NEW), want)


def test_an_assistant_of_this_class_sees_the_images_and_keeps_its_cache_right(model, processor):
    """One that is wrong only where a logits processor of its own makes it so is right everywhere else."""
    inputs, assistant = prompt(processor, "image"), blurred(0.0)
    start, spoiled = inputs.input_ids.shape[1], {2, 3, 11, 24}

    def spoil(_, args, kwargs, output):
        if kwargs[CACHE_NAME].get_seq_length() - start in spoiled:
            output.logits.neg_()

    assistant.register_forward_hook(spoil, with_kwargs=True)
    encodings, rounds = count_calls(assistant.vision_model), count_calls(model.language_model.lm_head)
    model.generate(**inputs, assistant_model=assistant, min_new_tokens=31, max_new_tokens=31)
    # Five drafts and one token of the target's, unless a draft is spoiled. The rounds end at these tokens.
    assert len(rounds) - 1 == len([2, 3, 9, 11, 17, 23, 24, 30])
    assert len(encodings) == 1


@pytest.mark.parametrize("drafter", ["lookup", "hybrid"])
@pytest.mark.parametrize("at", range(12, 20))
def test_speculative_decoding_stop_where_greedy_stops(model, processor, drafter, at):
    ids, options = text_ids(1, 30), drafting(drafter)
    free = model.generate(ids, max_new_tokens=NEW, **plain(options))[0, 30:]
    strings = {"stop_strings": processor.decode(free[at - 4 : at]), "tokenizer": processor.tokenizer}
    for stop in ({"max_new_tokens": at}, {"eos_token_id": free[at].item()}, strings):
        stop = WITH_LOGITS | stop
        got, want = model.generate(ids, **options, **stop), model.generate(ids, **plain(options), **stop)
        assert torch.equal(got.sequences, want.sequences)
        assert got[CACHE_NAME].get_seq_length() == got.sequences.shape[1] - 1


@pytest.mark.parametrize("drafter", ["lookup", "hybrid"])
@pytest.mark.parametrize("cached", [10, 29])
def test_speculative_decoding_continue_a_cache_and_leave_it_an_ordinary_one(model, drafter, cached):
    ids, cache, options = text_ids(1, 30), NemotronHCache(model.config), drafting(drafter) | {"max_new_tokens": NEW}
    with torch.no_grad():
        model(ids[:, :cached], cache=cache)
    assert torch.equal(model.generate(ids, cache=cache, **options), model.generate(ids, **plain(options)))
    with pytest.raises(NotImplementedError, match="cannot be rewound"):
        cache.crop(-1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_ids": text_ids(2, 5)}, "one row at a time, not 2"),
        ({"cache_implementation": "static"}, "do not work with cache_implementation='static'"),
        ({"output_hidden_states": True, "prefill_chunk_size": 2}, "output_hidden_states, prefill_chunk_size"),
        ({"use_cache": False}, "use_cache=False rules out"),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 5, 64)}, "input_ids of the whole sequence"),
    ],
)
def test_what_speculative_decoding_cannot_do_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**{"input_ids": text_ids(1, 5)} | options, max_new_tokens=4, prompt_lookup_num_tokens=3)
