"""`cache_implementation="static"`: the results of ordinary decoding, from a step with fixed shapes and addresses."""

import copy

import pytest
import torch
from support import assert_close, assert_relatively_close, checkpoints, text_ids
from support.decoding import EAGER, STATIC, at_each_step, exactly, logits_of, ragged, tensors_of
from transformers import CompileConfig

from nemotron_h_vl import NemotronHCache
from nemotron_h_vl.hf.compat import CACHE_NAME

MANY_STEPS = 530  # more than an ordinary cache has spare positions


@pytest.fixture
def shallow():
    return checkpoints.make_model(hybrid_override_pattern="M*-")


@pytest.mark.slow
def test_the_step_compiles_whole_and_once_however_the_context_grows(shallow):
    graphs = []
    runs = []

    def backend(graph, _):
        def run(*inputs):
            runs.append(graph)
            return graph(*inputs)

        graphs.append(graph)
        return run

    torch.compiler.reset()
    compiled = CompileConfig(fullgraph=True, backend=backend, mode=None)
    got = logits_of(shallow, ragged(shallow), MANY_STEPS, **STATIC, compile_config=compiled)
    assert len(graphs) == 1
    assert len(runs) == MANY_STEPS - 2
    assert_close(got, logits_of(shallow, ragged(shallow), MANY_STEPS))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)], ids=str)
def test_a_step_on_the_kernels_compiles_whole(shallow, dtype, tolerance):
    torch.compiler.reset()
    same_tokens = {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids)]}
    inputs = ragged(shallow.to("cuda", dtype)) | same_tokens
    got = logits_of(shallow, inputs, **STATIC, compile_config=CompileConfig(fullgraph=True))
    assert_relatively_close(got, logits_of(shallow, inputs, **EAGER), tolerance)


def test_every_tensor_of_the_cache_keeps_its_address(shallow):
    cache = NemotronHCache(shallow.config)
    seen = []  # the tensors are held, so that no address is used twice
    note = at_each_step(lambda: seen.append(tensors_of(cache)))
    shallow.generate(**ragged(shallow), **exactly(12), **STATIC, cache=cache, num_beams=2, logits_processor=note)
    addresses = {tuple(map(torch.Tensor.data_ptr, tensors)) for tensors in seen[1:]}
    assert len(addresses) == 1


def test_a_returned_cache_is_untouched_by_later_calls_and_continues_rows_that_ended_early(model):
    inputs = ragged(model)
    stop = model.generate(**inputs, max_new_tokens=3)[0, -1].item()
    options = {"max_new_tokens": 9, "eos_token_id": stop, "return_dict_in_generate": True, "output_hidden_states": True}
    got = model.generate(**inputs, **options, **STATIC)
    want = model.generate(**inputs, **options)
    saved = copy.deepcopy(got[CACHE_NAME])
    model.generate(inputs["input_ids"].flip(1), **options, **STATIC)
    assert all(map(torch.equal, tensors_of(got[CACHE_NAME]), tensors_of(saved)))
    for ours, theirs in zip(got.hidden_states, want.hidden_states, strict=True):
        assert_close(torch.stack(ours), torch.stack(theirs))

    ids = torch.cat([got.sequences, text_ids(3, 4)], dim=1)
    more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    continued = logits_of(model, more, cache=got[CACHE_NAME], **STATIC)
    assert_close(continued, logits_of(model, more, cache=want[CACHE_NAME]))


def test_a_change_of_weights_between_calls_is_seen(model):
    logits_of(model, ragged(model), **STATIC)
    model.language_model.backbone.layers[0].mixer.A_log.data += 1
    assert_close(logits_of(model, ragged(model), **STATIC), logits_of(model, ragged(model)))


def test_offloaded_layers_run_without_a_graph(published, model, tmp_path):
    places = {"vision_model": "cpu", "mlp1": "cpu", "language_model.lm_head": "cpu", "language_model.backbone": "disk"}
    offloaded = type(model).from_pretrained(published, device_map=places, offload_folder=tmp_path)
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert_close(logits_of(offloaded, ragged(model), **STATIC), logits_of(model, ragged(model)))


def test_continuous_batching_is_refused_with_a_pointer_to_vllm(model):
    with pytest.raises(NotImplementedError, match="vLLM"):
        model.generate_batch([[11, 12]])
