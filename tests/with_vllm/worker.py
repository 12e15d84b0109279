"""Runs in vLLM's environment, which has neither this package nor the tests' helpers.

python worker.py JOB.pickle RESULT.pickle, where a job is the name of a function here and its keyword arguments.
"""

import pickle
import sys
from importlib import metadata
from pathlib import Path

import torch

ENGINE = {
    "trust_remote_code": True,
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 2048,
    "max_num_seqs": 4,
    "enable_prefix_caching": False,  # the CPU's Mamba prefill fails with it
    "distributed_executor_backend": "uni",
    "skip_mm_profiling": True,
    "gpu_memory_utilization": 0.1,
    "mm_device_do_normalize": False,  # or releases from 0.35 on resize in uint8
}


class TorchWithoutBfloat16:
    """For the modules of vLLM that cast an encoder's output to bfloat16, whatever the model's dtype."""

    def __getattr__(self, name):
        return getattr(torch, "float32" if name == "bfloat16" else name)


def generate(model, requests, vision_encoder=None, **engine):
    """Each request's prompt ids, greedy tokens and top log-probabilities, and what else needs a running engine."""
    import vllm
    from vllm.model_executor.models import nano_nemotron_vl, parakeet
    from vllm.multimodal import MULTIMODAL_REGISTRY

    nano_nemotron_vl.torch = parakeet.torch = TorchWithoutBfloat16()
    llm, answers = vllm.LLM(model, **ENGINE | engine), {}
    for name, request in requests.items():
        settings = vllm.SamplingParams(temperature=0, max_tokens=request.pop("max_tokens", 12), logprobs=5)
        (done,) = llm.generate(request, settings, use_tqdm=False)
        (output,) = done.outputs
        steps = [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]
        answers[name] = {"prompt": list(done.prompt_token_ids), "tokens": list(output.token_ids), "top": steps}

    if engine.get("disable_log_stats") is False:
        answers["metrics"] = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    profiled = MULTIMODAL_REGISTRY.create_processor(llm.model_config).get_dummy_mm_inputs({"image": 1})
    answers["profiling image"] = {"prompt": list(profiled["prompt_token_ids"])}
    if vision_encoder:
        (answers["vision encoder"],) = llm.apply_model(lambda served: run_vision_encoder(served, **vision_encoder))
    return answers


@torch.no_grad()
def run_vision_encoder(served, weights, inputs):
    """A `RadioModel` with these weights alone: any that it does not take from them stays NaN."""
    radio = served.vision_model
    assert type(radio).__name__ == "RadioModel"
    for name, parameter in radio.named_parameters():
        if not name.endswith(("ls1", "ls2", "lambda1")):  # layer scales, which C-RADIOv2 lacks, start at one
            parameter.fill_(torch.nan)
    radio.load_weights(weights)
    return [tuple(radio(pixels)) for pixels in inputs]


def read_videos(cases):
    """What the server makes of each (file, --media-io-kwargs): frames, their numbers and the frame rate."""
    from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

    results = []
    for path, options in cases:
        loaded = VideoMediaIO(ImageMediaIO(), video_backend="nemotron_vl", **options).load_file(Path(path))
        frames, facts = getattr(loaded, "media", loaded)
        results.append((torch.tensor(frames), list(facts["frames_indices"]), facts["fps"]))
    return results


def ask_through_openai(url, requests):
    import openai

    client = openai.OpenAI(base_url=url, api_key="none")
    (model,) = client.models.list()
    ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    options = {"model": model.id, "temperature": 0, "logprobs": True, "top_logprobs": 5, "extra_body": ids}
    return [client.chat.completions.create(**request, **options).model_dump() for request in requests]


def installed_packages():
    return [distribution.name for distribution in metadata.distributions()]


if __name__ == "__main__":
    function, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_bytes(pickle.dumps(globals()[function](**arguments)))
