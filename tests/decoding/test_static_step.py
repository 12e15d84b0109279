"""`cache_implementation="static"`: the results of ordinary decoding, from a step that a CUDA graph can replay."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    DEVICES,
    Operations,
    assert_close,
    assert_relatively_close,
    checkpoints,
    count_calls,
    scattered_mask,
    text_ids,
)
from transformers import CompileConfig, LogitsProcessorList

from nemotron_h_vl import NemotronHCache
from nemotron_h_vl.hf.compat import CACHE_NAME

STATIC = {"cache_implementation": "static"}
WITH_LOGITS = {"min_new_tokens": 12, "max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}


def ragged(model, length=40):
    return {
        "input_ids": text_ids(3, length).to(model.device),
        "attention_mask": scattered_mask(3, length, 1).to(model.device),
    }


def logits_of(model, inputs, **options):
    return torch.stack(model.generate(**inputs, **WITH_LOGITS | options).logits)


def tensors_of(cache):
    return [tensor for layer in cache.layers for tensor in layer.tensors.values()]


def at_each_step(function):
    def processor(ids, scores):
        function()
        return scores

    return LogitsProcessorList([processor])


def test_the_step_compiles_whole_and_once_however_the_context_grows(model):
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    torch.compiler.reset()
    # More steps than an ordinary cache has spare positions.
    options, inputs = {"min_new_tokens": 530, "max_new_tokens": 530}, ragged(model)
    compiled = CompileConfig(fullgraph=True, backend=backend, mode=None)
    got = logits_of(model, inputs, **options, **STATIC, compile_config=compiled)
    assert (len(graphs), len(runs)) == (1, 528)
    assert_close(got, logits_of(model, inputs, **options))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)], ids=str)
def test_a_step_on_the_kernels_compiles_whole(dtype, tolerance):
    model = checkpoints.make_model(hybrid_override_pattern="M*-").to("cuda", dtype)
    torch.compiler.reset()
    inputs = ragged(model) | {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids)]}  # the same tokens in both runs
    got = logits_of(model, inputs, **STATIC, compile_config=CompileConfig(fullgraph=True))
    assert_relatively_close(got, logits_of(model, inputs), tolerance)


def makes_the_host_wait(function, args):
    """For a value, or for a shape that depends on values."""
    if function is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return function == "tolist" or bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
    )


def test_a_step_reads_no_value_on_the_host(model, monkeypatch):
    operations, counts, to_list = Operations(), [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: operations.calls.append(("tolist", ())) or to_list(x))
    model.register_forward_pre_hook(lambda *_: operations.calls.clear())
    model.register_forward_hook(lambda *_: counts.append(sum(makes_the_host_wait(*call) for call in operations.calls)))
    with operations:
        logits_of(model, ragged(model), **STATIC)
    assert counts[0] > 0  # the prompt's mask
    assert counts[1:] == [0] * 11


@pytest.mark.parametrize("beams", [1, 2])
def test_every_tensor_of_the_cache_keeps_its_address(model, beams):
    cache, seen = NemotronHCache(model.config), []
    note = at_each_step(lambda: seen.append(tensors_of(cache)))  # held, so that no address is used twice
    lengths = {"min_new_tokens": 530, "max_new_tokens": 530} if beams == 1 else WITH_LOGITS
    model.generate(**ragged(model), **lengths, **STATIC, cache=cache, num_beams=beams, logits_processor=note)
    assert len({tuple(tensor.data_ptr() for tensor in tensors) for tensors in seen[1:]}) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_returned_cache_is_untouched_by_later_calls_and_continues_rows_that_ended_early(model, device):
    inputs = ragged(model.to(device))
    stop = model.generate(**inputs, max_new_tokens=3)[0, -1].item()
    options = {"max_new_tokens": 9, "eos_token_id": stop, "return_dict_in_generate": True, "output_hidden_states": True}
    got, want = model.generate(**inputs, **options, **STATIC), model.generate(**inputs, **options)
    saved = copy.deepcopy(got[CACHE_NAME])
    model.generate(inputs["input_ids"].flip(1), **options, **STATIC)
    assert all(map(torch.equal, tensors_of(got[CACHE_NAME]), tensors_of(saved)))
    for ours, theirs in zip(got.hidden_states, want.hidden_states, strict=True):
        assert_close(torch.stack(ours), torch.stack(theirs))

    ids = torch.cat([got.sequences, text_ids(3, 4).to(device)], dim=1)
    more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert_close(
        logits_of(model, more, cache=got[CACHE_NAME], **STATIC), logits_of(model, more, cache=want[CACHE_NAME])
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_change_of_weights_between_calls_is_seen(model, device):
    inputs = ragged(model.to(device))
    logits_of(model, inputs, **STATIC)
    model.language_model.backbone.layers[0].mixer.A_log.data += 1
    assert_close(logits_of(model, inputs, **STATIC), logits_of(model, inputs))


def test_offloaded_layers_run_without_a_graph(published, model, tmp_path):
    places = {"vision_model": "cpu", "mlp1": "cpu", "language_model.lm_head": "cpu", "language_model.backbone": "disk"}
    offloaded = type(model).from_pretrained(published, device_map=places, offload_folder=tmp_path)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert_close(logits_of(offloaded, ragged(model), **STATIC), logits_of(model, ragged(model)))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_steps_are_replayed_and_equal_an_uncached_run(model, backend, dtype):
    model.to("cuda", dtype).config.mamba_backend = backend
    inputs, calls = ragged(model, 700), count_calls(model.language_model.backbone.layers[0])
    output = model.generate(**inputs, **WITH_LOGITS, **STATIC, suppress_tokens=list(range(10)))
    assert len(calls) == 3  # the prompt, one step, and the capture
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 11), value=1)
    model.float().set_attn_implementation("eager")
    want = model(output.sequences[:, :-1], mask, logits_to_keep=12).logits
    assert_relatively_close(torch.stack(output.logits, 1), want, 1e-4 if dtype == torch.float32 else 5e-2)


@pytest.mark.gpu
def test_a_replayed_step_never_waits_for_the_device(model):
    modes = iter([0] * 3 + ["error"] * 9)  # after the prompt, the first step and the capture
    model.to("cuda", torch.bfloat16).register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode(next(modes)))
    model.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode(0), always_call=True)
    assert len(logits_of(model, ragged(model), **STATIC)) == 12


@pytest.mark.gpu
def test_graphs_give_their_memory_back(model):
    inputs, reserved = ragged(model.cuda()), []
    for _ in range(6):
        logits_of(model, inputs, **STATIC)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]


@pytest.mark.gpu
def test_threads_can_share_a_model(model):
    prompts = [ragged(model.cuda(), length) for length in range(30, 38)]
    want = [logits_of(model, inputs) for inputs in prompts]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda inputs: logits_of(model, inputs, **STATIC), prompts))
    assert_close(torch.stack(got), torch.stack(want))
