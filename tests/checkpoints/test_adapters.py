"""Adapters that touch the embeddings, or are not plain LoRA, against the model that was trained."""

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from support import assert_close, parse_checkpoints, picture
from transformers import AutoModel, AutoProcessor

from nemotron_h_vl.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:(Setting `save_embedding_layers`|Found unexpected.*modules_to_save)")

NEW = [266, 267]  # the ids of two added tokens
KINDS = {
    "lora": {},
    "modules_to_save": {"modules_to_save": ["embeddings", "lm_head"]},
    "only the head to save": {"modules_to_save": ["lm_head"]},
    "trainable tokens": {"trainable_token_indices": NEW},
    "trainable tokens in the head too": {"trainable_token_indices": {"embeddings": NEW, "lm_head": NEW}},
    "lora on both": {"target_modules": ["in_proj", "embeddings", "lm_head"]},
    "dora with biases": {"use_dora": True, "target_modules": ["in_proj", "qkv"], "bias": "all"},
    "pissa": {"init_lora_weights": "pissa"},
}


def export(source, folder):
    return main(["export", str(source), str(folder / "out"), "--adapter", str(folder / "adapter")])


def train(model, inputs):
    """Every trainable tensor has to get a gradient, and so to change."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trainable, lr=0.01)
    model.train()
    for _ in range(2):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in trainable)
    return model.eval()


def with_new_tokens(published, processor, rows=268, **options):
    torch.manual_seed(0)
    assert processor.tokenizer.add_tokens(["<cat>", "<dog>"]) == 2
    model = AutoModel.from_pretrained(published)
    model.resize_token_embeddings(rows, mean_resizing=False)
    inputs = processor(picture(0, 64, 64), "<image> a <cat> or <dog>?", return_tensors="pt")
    lora = LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ["in_proj"]} | options)
    return train(get_peft_model(model, lora), inputs), inputs


@pytest.mark.filterwarnings("ignore:PiSSA changes the base weights")
@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_give_the_trained_logits(published, processor, tmp_path, kind):
    trained, inputs = with_new_tokens(published, processor, **KINDS[kind])
    trained.save_pretrained(tmp_path / "adapter")
    processor.save_pretrained(tmp_path / "adapter")
    wanted = trained(**inputs).logits

    base = AutoModel.from_pretrained(published)
    base.resize_token_embeddings(268, mean_resizing=False)
    assert_close(PeftModel.from_pretrained(base, tmp_path / "adapter")(**inputs).logits, wanted)

    assert export(published, tmp_path) == 0
    assert AutoProcessor.from_pretrained(tmp_path / "out").tokenizer.encode("<dog>") == [267]
    assert_close(AutoModel.from_pretrained(tmp_path / "out")(**inputs).logits, wanted)


@pytest.mark.parametrize("rows", [268, 300])
def test_spare_rows_may_be_used_or_cut_off(tmp_path, processor, model, capsys, rows):
    """The published model has more embeddings than tokens, so the usual resize shrinks it."""
    model.resize_token_embeddings(300, mean_resizing=False)
    model.save_pretrained(tmp_path / "roomy")
    processor.save_pretrained(tmp_path / "roomy")
    trained, inputs = with_new_tokens(tmp_path / "roomy", processor, rows, trainable_token_indices=NEW)
    trained.save_pretrained(tmp_path / "adapter")
    assert export(tmp_path / "roomy", tmp_path) == 1
    assert "Save the processor beside the adapter" in capsys.readouterr().err
    processor.save_pretrained(tmp_path / "adapter")
    assert export(tmp_path / "roomy", tmp_path) == 0
    assert_close(AutoModel.from_pretrained(tmp_path / "out")(**inputs).logits, trained(**inputs).logits)


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        ("lora", "no embeddings", "268 tokens, and the model only 266 embeddings. Save the adapter again"),
        ("trainable tokens", "no embeddings", "save_embedding_layers=True"),
        ("only the head to save", "no embeddings", "does not hold the resized language_model.backbone.embeddings"),
        ("lora", "no processor", "Save the processor beside the adapter"),
    ],
)
def test_an_adapter_that_lacks_a_part_of_its_added_tokens_is_refused(
    published, processor, tmp_path, capsys, kind, fault, message
):
    trained, _ = with_new_tokens(published, processor, **KINDS[kind])
    trained.save_pretrained(tmp_path / "adapter", save_embedding_layers=fault != "no embeddings")
    if fault != "no processor":
        processor.save_pretrained(tmp_path / "adapter")
    assert export(published, tmp_path) == 1
    assert message in capsys.readouterr().err


def test_a_tokenizer_saved_alone_beside_the_adapter_is_the_one_exported(published, processor, tmp_path):
    trained, _ = with_new_tokens(published, processor)
    trained.save_pretrained(tmp_path / "adapter")
    processor.tokenizer.save_pretrained(tmp_path / "adapter")
    assert export(published, tmp_path) == 0
    assert AutoProcessor.from_pretrained(tmp_path / "out").tokenizer.encode("<dog>") == [267]


def test_another_method_is_merged_too(published, processor, tmp_path):
    ia3 = IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"])
    inputs = processor(text="Some text.", return_tensors="pt")
    trained = train(get_peft_model(AutoModel.from_pretrained(published), ia3), inputs)
    trained.save_pretrained(tmp_path / "adapter")
    assert export(published, tmp_path) == 0
    assert_close(AutoModel.from_pretrained(tmp_path / "out")(**inputs).logits, trained(**inputs).logits)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|no longer tied)")
@pytest.mark.parametrize(
    ("options", "can_merge"),
    [
        ({"trainable_token_indices": [5, 6]}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
    ],
)
def test_parses_tied_head_is_merged_only_if_it_stays_tied(tmp_path, capsys, options, can_merge):
    source = parse_checkpoints.write_published(tmp_path / "source", parse_checkpoints.make_config())
    inputs = AutoProcessor.from_pretrained(source)(picture(0, 64, 64), "Some text.", return_tensors="pt")
    model = AutoModel.from_pretrained(source)
    if can_merge:
        model.resize_token_embeddings(model.config.vocab_size + 2, mean_resizing=False)
    trained = train(get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"]} | options)), inputs)
    trained.save_pretrained(tmp_path / "adapter")
    AutoProcessor.from_pretrained(source).save_pretrained(tmp_path / "adapter")
    assert export(source, tmp_path) == (0 if can_merge else 1)
    if can_merge:
        assert_close(AutoModel.from_pretrained(tmp_path / "out")(**inputs).logits, trained(**inputs).logits)
    else:
        assert "stores them as one matrix" in capsys.readouterr().err
