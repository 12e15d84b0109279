"""Text-only checkpoints through `NemotronHForCausalLM`: loading, saving, the draft head and adapters."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import assert_close, published_file, text_checkpoints, text_ids
from support.decoding import exactly
from support.text_checkpoints import DENSE, EXPERTS, LATENT, WITH_DRAFT_HEAD, make_weights, write_published

from nemotron_h_vl import LORA_TARGETS, NemotronHConfig, NemotronHForCausalLM

EXPERT = "backbone.layers.1.mixer.experts"


@torch.no_grad()
@pytest.mark.parametrize("sizes", [DENSE, EXPERTS, LATENT], ids=["dense", "experts", "latent"])
def test_a_checkpoint_goes_to_transformers_own_class_and_back(tmp_path, sizes):
    ids = text_ids(1, 17)
    # Release 5.17 clamps the time step to time_step_min.
    model = NemotronHForCausalLM.from_pretrained(write_published(tmp_path, sizes), time_step_min=1e-9)
    model.save_pretrained(tmp_path / "ours")
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert type(peer) is transformers.NemotronHForCausalLM  # `register` has left it alone
    assert_close(model(ids).logits, peer(ids).logits)
    assert torch.equal(model.generate(ids, **exactly(4)), peer.generate(ids, **exactly(4)))

    peer.save_pretrained(tmp_path / "theirs")
    assert torch.equal(NemotronHForCausalLM.from_pretrained(tmp_path / "theirs")(ids).logits, model(ids).logits)


def test_the_draft_head_is_saved_as_it_came_with_code_that_loads_it(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    NemotronHForCausalLM.from_pretrained(write_published(tmp_path, WITH_DRAFT_HEAD)).save_pretrained(tmp_path / "saved")
    want = make_weights(WITH_DRAFT_HEAD)
    torch.testing.assert_close(load_file(tmp_path / "saved" / "model.safetensors"), want, rtol=0, atol=0)

    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert type(again).__module__.startswith("transformers_modules.")
    torch.testing.assert_close(again.state_dict(), want, rtol=0, atol=0)
    assert not any(weight.requires_grad for weight in again.mtp.parameters())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EXPERT}.7.up_proj.weight": None}, rf"missing 1 tensor \({EXPERT}.7.up_proj.weight\)"),
        ({f"{EXPERT}.8.up_proj.weight": torch.ones(48, 32)}, rf"no place for 1 tensor \({EXPERT}.8.up_proj.weight\)"),
        ({"backbone.layers.1.mixer.gate.e_score_correction_bias": None}, "missing .*e_score_correction_bias"),
        ({"mtp.layers.0.eh_proj.weight": None}, "missing .*mtp.layers.0.eh_proj.weight"),
    ],
)
def test_a_missing_or_extra_tensor_is_named(tmp_path, changes, message):
    weights = {name: tensor for name, tensor in (make_weights(WITH_DRAFT_HEAD) | changes).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        NemotronHForCausalLM.from_pretrained(write_published(tmp_path, WITH_DRAFT_HEAD, weights))


def test_a_router_that_is_stored_in_float32_stays_so(tmp_path):
    weights = {name: t if ".gate." in name else t.bfloat16() for name, t in make_weights(EXPERTS).items()}
    model = NemotronHForCausalLM.from_pretrained(write_published(tmp_path, EXPERTS, weights), dtype=torch.bfloat16)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_lora_trains_every_expert_and_nothing_in_the_draft_head():
    torch.manual_seed(0)
    plain, ids = text_checkpoints.make_model(WITH_DRAFT_HEAD), text_ids(2, 20)
    before = plain(ids).logits
    targets = [name for name in LORA_TARGETS if name != "out_proj"]  # which PEFT refuses for this model_type
    model = get_peft_model(plain, LoraConfig(target_modules=targets, init_lora_weights=False)).train()
    model(ids, labels=ids).loss.backward()
    trained = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert all(gradient.any() for gradient in trained.values())
    assert sum(".experts." in name for name in trained) == 2 * 8 * 2 * 2  # layers, experts, projections, A and B

    adapted = model.eval()(ids).logits
    assert (adapted - before).abs().max() > 0.1
    assert_close(model.merge_and_unload()(ids).logits, adapted)


def test_nemotron_3_supers_draft_head_has_the_published_size():
    sizes = json.loads(published_file("nemotron-3-super.config.json", "nemotron-text").read_text())
    sizes |= {"hybrid_override_pattern": "M", "num_hidden_layers": 1}
    with torch.device("meta"):
        model = NemotronHForCausalLM(NemotronHConfig(**sizes))
    tensors = model.mtp.state_dict().values()
    assert (len(tensors), sum(tensor.numel() for tensor in tensors)) == (1040, 2_942_325_248)
