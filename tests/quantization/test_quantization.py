"""ModelOpt's FP8 and NVFP4 exports, against a plain model with the decoded weights; and bitsandbytes."""

import copy
import json
import shutil
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import ROOT, assert_close, assert_relatively_close, checkpoints, picture, text_ids
from support.modelopt_exports import FP4, FP8, make_export, quantize, settings, write
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments, default_data_collator
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.checkpoints import loading
from nemotron_h_vl.checkpoints.memory import FreeMemory
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.ops import packed_torch
from nemotron_h_vl.quantization.linear import PackedLinear

LAYERS = "language_model.backbone.layers"
UP = f"{LAYERS}.1.mixer.up_proj"
both_formats = pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])


def make_layer(tensors, columns):
    scales = set(tensors) - {"weight", "bias"}
    layer = PackedLinear(nn.Linear(columns, len(tensors["weight"]), bias="bias" in tensors), scales)
    layer.load_state_dict(tensors)
    return layer


def bits(tensors):
    return {name: (t.dtype, t.shape, t.cpu().flatten().view(torch.uint8).tolist()) for name, t in tensors.items()}


@pytest.fixture
def inputs(processor):
    return processor(picture(0, 150, 70), "<image>\nDescribe.", return_tensors="pt")


@pytest.fixture
def bnb():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # or the import would ask the Hub for a CPU kernel
        return pytest.importorskip("bitsandbytes")


@both_formats
def test_decoding_equals_modelopts_own(algorithm):
    recorded = load_file(ROOT / "tests" / "data" / "modelopt_vectors.safetensors")
    tensors = {name.split(".")[1]: t for name, t in recorded.items() if name.startswith(algorithm)}
    decoded = tensors.pop("decoded")
    matrix = (tensors["weight"], tensors["weight_scale"], tensors.get("weight_scale_2"))
    assert torch.equal(packed_torch.product(torch.eye(64), *matrix).T, decoded)
    # The CPU's kernel rounds once, where ModelOpt rounds the product of the two scales first.
    torch.testing.assert_close(make_layer(tensors, 64)(torch.eye(64)).T, decoded, rtol=2e-7, atol=0)


def test_every_code_has_its_value():
    every, one = torch.arange(256).byte(), torch.tensor(1.0)
    finite = every[every % 128 != 127].view(FP8)[:, None]
    assert torch.equal(make_layer({"weight": finite, "weight_scale": one}, 1)(torch.eye(1)).T, finite.float())
    tensors = {"weight": every.expand(254, -1), "weight_scale": finite.expand(-1, 32), "weight_scale_2": one}
    values = torch.stack([FP4[every.long() % 16], FP4[every.long() // 16]], dim=1).flatten()
    assert torch.equal(make_layer(tensors, 512)(torch.eye(512)).T, values * finite.float())


@both_formats
@pytest.mark.parametrize("shape", [(1,), (2, 5)])
def test_products_and_gradients_in_blocks_keep_no_decoded_weights(algorithm, shape, monkeypatch):
    monkeypatch.setattr(packed_torch, "CPU_BLOCK", 7 * 32)
    torch.manual_seed(0)
    tensors, decoded = quantize(torch.randn(45, 32), algorithm)
    bias, x, saved = torch.randn(45), torch.randn(*shape, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        got = make_layer(tensors | {"bias": bias}, 32)(x)
    want = x @ decoded.T + bias
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y, x, want.detach())[0] for y in (got, want)), 1e-3)
    assert sum(saved) == sum(t.nbytes for t in tensors.values())


@pytest.mark.parametrize(
    ("algorithm", "in_config", "beside", "sharded"),
    [
        ("FP8", None, None, False),
        ("FP8", {"quant_method": "modelopt", "quant_algo": "FP8"}, None, True),
        ("NVFP4", None, settings("NVFP4"), True),
        ("NVFP4", settings("NVFP4"), settings("NVFP4"), False),
    ],
)
@pytest.mark.parametrize("loader", [AutoModelForCausalLM, NemotronH_Nano_VL_V2])
def test_an_export_loads_packed_and_saves_as_it_came(tmp_path, inputs, loader, algorithm, in_config, beside, sharded):
    tensors, plain = make_export(algorithm)
    model = loader.from_pretrained(write(tmp_path, tensors, in_config, beside, sharded), mamba_backend="torch")
    assert bits(model.state_dict()) == bits(tensors)
    assert model.config.mamba_backend == "torch"
    assert type(model.get_submodule(f"{LAYERS}.6.mixer.q_proj")) is nn.Linear
    assert not any(t.requires_grad for t in model.get_submodule(UP).parameters())
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=4) for each in (model, plain)))

    model.save_pretrained(saved := tmp_path / "saved")
    assert bits(load_file(saved / "model.safetensors")) == bits(tensors)
    config = json.loads((saved / "config.json").read_text())
    assert config.get("quantization_config") == in_config
    assert "nemotron_h_vl_modelopt" not in json.dumps(config)
    assert [json.loads(file.read_text()) for file in saved.glob("hf_quant*")] == [beside] * bool(beside)
    assert bits(loader.from_pretrained(saved).state_dict()) == bits(tensors)


def test_an_export_is_an_ordinary_model_to_transformers(tmp_path):
    tensors, _ = make_export("FP8")
    model = AutoModelForCausalLM.from_pretrained(write(tmp_path, tensors))
    rows = [{"input_ids": ids, "labels": ids} for ids in text_ids(2, 8)]
    options = TrainingArguments(tmp_path / "run", max_steps=1, learning_rate=0.1, use_cpu=True, report_to=[])
    Trainer(model, options, default_data_collator, rows).train()
    trained = load_file(tmp_path / "run" / "checkpoint-1" / "model.safetensors")
    assert not torch.equal(trained["language_model.lm_head.weight"], tensors["language_model.lm_head.weight"])
    packed = [name for name in tensors if name.startswith(UP)]
    assert bits({name: trained[name] for name in packed}) == bits({name: tensors[name] for name in packed})

    model.half().save_pretrained(tmp_path / "given", state_dict=dict(tensors))
    assert bits(load_file(tmp_path / "given" / "model.safetensors")) == bits(tensors)


def test_another_librarys_modelopt_quantizer_is_neither_displaced_nor_used(tmp_path, monkeypatch):
    for registry in (AUTO_QUANTIZER_MAPPING, AUTO_QUANTIZATION_CONFIG_MAPPING):
        assert "modelopt" not in registry
        monkeypatch.setitem(registry, "modelopt", None)  # fails if it is used
    tensors, _ = make_export("FP8")
    folder = write(tmp_path, tensors, {"quant_method": "modelopt", "quant_algo": "FP8"})
    assert bits(AutoModelForCausalLM.from_pretrained(folder).state_dict()) == bits(tensors)


@both_formats
def test_casts_leave_packed_tensors_and_scales_alone(tmp_path, inputs, algorithm):
    tensors, plain = make_export(algorithm)
    packed = {name: t for name, t in tensors.items() if "scale" in name or t.element_size() == 1}
    model = NemotronH_Nano_VL_V2.from_pretrained(write(tmp_path, tensors), dtype=torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        state = copy.deepcopy(model).float().to("cpu", dtype).state_dict()
        assert bits({name: state[name] for name in packed}) == bits(packed)
        assert {t.dtype for name, t in state.items() if name not in packed} == {dtype}
    assert_relatively_close(model(**inputs).logits, plain(**inputs).logits, 0.05)
    assert {t.device.type for t in model.to("meta", torch.float16).parameters()} == {"meta"}


@both_formats
def test_a_device_map_weighs_the_packed_size_and_offloads(tmp_path, inputs, algorithm):
    tensors, plain = make_export(algorithm)
    folder, size = write(tmp_path, tensors, sharded=True), sum(t.nbytes for t in tensors.values())
    options = {"device_map": "auto", "offload_folder": tmp_path / "offload"}
    roomy = NemotronH_Nano_VL_V2.from_pretrained(
        folder, max_memory={"cpu": plain.get_memory_footprint() - 1}, **options
    )
    assert not any(t.is_meta for t in roomy.parameters())
    model = NemotronH_Nano_VL_V2.from_pretrained(folder, max_memory={"cpu": size * 2 // 3}, **options)
    assert model.get_submodule(f"{LAYERS}.2.mixer.out_proj").weight.is_meta
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    with pytest.warns(UserWarning, match="offloaded"):
        model.save_pretrained(tmp_path / "saved")
    assert bits(load_file(tmp_path / "saved" / "model.safetensors")) == bits(tensors)


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        ("FP8", {"weight_scale": None}, "up_proj.weight is stored as F8_E4M3, but has no weight_scale"),
        ("FP8", {"weight_scale": torch.ones(128, 1)}, r"shape \[128, 1\], but should be F32 of shape \[\]"),
        ("FP8", {"weight": torch.ones(128, 64)}, "is F32 .* should be F8_E4M3"),
        ("NVFP4", {"weight_scale": None}, "scales for .*up_proj, but no weight_scale"),
        ("NVFP4", {"weight": None}, "scales for .*up_proj, but no weight"),
        ("NVFP4", {"weight_scale_2": None}, "up_proj.weight is U8 .* with weight_scale_2 is NVFP4"),
        ("NVFP4", dict.fromkeys(["weight_scale", "weight_scale_2", "input_scale"]), "stored as U8"),
        ("NVFP4", {"weight_scale": torch.ones(128, 2).to(FP8)}, r"should be F8_E4M3 of shape \[128, 4\]"),
        ("NVFP4", {"weight_scale": torch.ones(128, 4).byte()}, "is U8 .* should be F8_E4M3"),
        ("NVFP4", {"pre_quant_scale": torch.ones(64)}, "pre_quant_scale, so it is quantised with AWQ"),
    ],
)
def test_a_malformed_export_is_refused(tmp_path, algorithm, changes, message):
    tensors = make_export(algorithm)[0] | {f"{UP}.{name}": tensor for name, tensor in changes.items()}
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(write(tmp_path, {k: t for k, t in tensors.items() if t is not None}))


@pytest.mark.parametrize("place", ["in_config", "beside"])
def test_another_algorithm_is_refused(tmp_path, place):
    with pytest.raises(ValueError, match="quantised with W4A8_AWQ"):
        AutoModelForCausalLM.from_pretrained(write(tmp_path, None, **{place: settings("W4A8_AWQ")}))


def test_an_adapter_loads_onto_an_export(tmp_path, inputs):
    tensors, decoded = make_export("FP8")
    packed = AutoModelForCausalLM.from_pretrained(write(tmp_path / "export", tensors))
    adapted = get_peft_model(decoded, LoraConfig(target_modules=["in_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    packed.load_adapter(str(tmp_path / "adapter"))
    assert_close(packed(**inputs).logits, adapted(**inputs).logits)

    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "export")
    adapted.save_pretrained(tmp_path / "adapter")
    together = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(together(**inputs).logits, adapted(**inputs).logits)


def test_an_export_is_not_quantised_again(tmp_path):
    folder = write(tmp_path, make_export("FP8")[0])
    with pytest.raises(ValueError, match="quantised already"):
        NemotronH_Nano_VL_V2.from_pretrained(folder, quantization_config=BitsAndBytesConfig(load_in_8bit=True))


def test_ask_answers_from_an_export(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    tensors, plain = make_export("NVFP4")
    picture(0, 70, 70).save(image := tmp_path / "picture.png")
    answers = []
    for folder in (write(tmp_path / "packed", tensors), write(tmp_path / "plain", plain.state_dict())):
        assert main(["ask", "What?", str(image), "--model", str(folder), "--max-new-tokens=6"]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != "\n"


@pytest.mark.parametrize(("algorithm", "needed"), [("FP8", 17.5), ("NVFP4", 12.7)])  # 15.4 and 10.6 GB, and 2.1 to work
@pytest.mark.parametrize("evidence", ["hf_quant_config.json", "model.safetensors.index.json"])
def test_the_memory_check_uses_the_packed_size(tmp_path, monkeypatch, algorithm, needed, evidence):
    shutil.copy(ROOT / "config.json", tmp_path)
    checkpoint, content = loading.NanoCheckpoint(str(tmp_path)), settings(algorithm)
    if "index" in evidence:
        matrices = [name for name, *_ in checkpoints.tensor_recipes(checkpoint.config) if "_proj." in name]
        suffixes = ["_scale", "_scale_2"] if algorithm == "NVFP4" else ["_scale"]
        content = {"weight_map": {name + suffix: "" for name in matrices for suffix in suffixes}}
    (tmp_path / evidence).write_text(json.dumps(content))
    monkeypatch.setattr(loading, "free_memory", lambda _: FreeMemory("RAM", 8e9))
    with pytest.raises(MemoryError, match=f"needs about {needed} GB"):
        checkpoint.check_memory()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [4, 8])
def test_bitsandbytes_quantises_the_language_layers_alone(tmp_path, bnb, inputs, width, device):
    sizes = {"mamba_num_heads": 32, "mamba_head_dim": 4}  # its 4-bit CPU kernel needs rows in multiples of 32
    config = checkpoints.make_config(**sizes)
    config.dtype = torch.bfloat16
    weights = checkpoints.make_weights(config)
    per_head = {name: t for name, t in weights.items() if name.endswith(("A_log", ".D", "dt_bias"))}
    folder = checkpoints.write_published(tmp_path, config, {k: t.bfloat16() for k, t in weights.items()} | per_head)
    asked = BitsAndBytesConfig(**{f"load_in_{width}bit": True}, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=asked, device_map=device)
    model.save_pretrained(saved := tmp_path / "saved")
    assert asked.llm_int8_skip_modules is None
    quantised = [
        name for name, part in model.named_modules() if isinstance(part, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)
    ]
    assert {f"{name}.weight" for name in quantised} == {name for name in weights if "_proj." in name}

    plain = checkpoints.make_model(**sizes)
    for name in quantised:
        weight = model.get_submodule(name).weight
        if width == 4:
            decoded = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        else:
            decoded = weight.data * weight.SCB[:, None] / 127
        plain.get_submodule(name).weight.data.copy_(decoded)
    want, inputs = plain(**inputs).logits, inputs.to(device)
    with torch.no_grad():
        assert_relatively_close(model(**inputs).logits, want, 0.1)
    tokens = model.generate(**inputs, max_new_tokens=4)
    if width == 4 and device == "cpu" and bnb.functional.has_avx512bf16():
        with pytest.raises(ValueError, match="save it before running it"):
            model.save_pretrained(saved)

    again = AutoModelForCausalLM.from_pretrained(saved, device_map=device)
    assert torch.equal(again.generate(**inputs, max_new_tokens=4), tokens)
    for each in (model, again):
        assert bits({name: each.get_parameter(name) for name in per_head}) == bits(per_head)
    assert loading.NanoCheckpoint(str(saved)).footprint("cpu").weights == (saved / "model.safetensors").stat().st_size
    answers = [model.generate(**inputs, max_new_tokens=6, cache_implementation=kind) for kind in ("static", "dynamic")]
    assert torch.equal(*answers)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:FP8 and NVFP4")
@both_formats
@pytest.mark.parametrize("route", ["device_map", "cuda", "offload"])
def test_an_export_on_a_gpu(tmp_path, inputs, algorithm, route):
    tensors, plain = make_export(algorithm)
    parts = ("vision_model", "mlp1", "language_model.backbone.embeddings", "language_model.backbone.norm_f")
    places = dict.fromkeys((*parts, "language_model.lm_head"), 0)
    places |= {f"{LAYERS}.{i}": "cpu" if i in (1, 2) else 0 for i in range(8)}
    device_map = {"device_map": "cuda", "cuda": None, "offload": places}[route]
    model = AutoModelForCausalLM.from_pretrained(write(tmp_path, tensors), device_map=device_map)
    if route == "cuda":
        assert bits(model.cuda().state_dict()) == bits(tensors)
    logits, tokens = plain(**inputs).logits, plain.generate(**inputs, max_new_tokens=8)
    assert_relatively_close(model(**inputs.to("cuda")).logits, logits, 0.01)
    assert model.generate(**inputs, max_new_tokens=8).tolist() == tokens.tolist()
    assert model.generate(**inputs, max_new_tokens=8, cache_implementation="static").tolist() == tokens.tolist()
