"""Use a checkpoint as users' scripts do. This imports nothing of the package, so it also runs where that is absent."""

import importlib
import json
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image
from support import clip, picture, says

TRUST = {"trust_remote_code": True}
# As in the scripts for the published model.
CHAT = [{"role": "system", "content": "/no_think"}, says("user", {"type": "image", "image": ""}, "Describe.")]


def use_nano(source, output, **hub):
    """What each Auto class and the pipeline answer. The model and the pipeline are saved under `output`."""
    image = picture(0, 150, 70)
    config = transformers.AutoConfig.from_pretrained(source, **TRUST, **hub)
    image_processor = transformers.AutoImageProcessor.from_pretrained(source, **TRUST, **hub)
    processor = transformers.AutoProcessor.from_pretrained(source, **TRUST, **hub)
    prompt = processor.tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=[prompt], images=[image], return_tensors="pt").to("cpu")
    inputs = {name: inputs[name] for name in ("pixel_values", "input_ids", "attention_mask")}

    tokens = []
    for auto in (transformers.AutoModel, transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        model = auto.from_pretrained(source, **TRUST, **hub, device_map="cpu", torch_dtype=torch.float32).eval()
        ids = model.generate(**inputs, max_new_tokens=5, do_sample=False, eos_token_id=processor.tokenizer.eos_token_id)
        tokens.append(ids[0].tolist())
    model.save_pretrained(Path(output, "model"))
    processor.save_pretrained(Path(output, "model"))

    pipe = transformers.pipeline("image-text-to-text", source, **TRUST, **hub, device="cpu")
    chat = [CHAT[0], says("user", {"type": "image", "image": image}, "Describe.")]
    answer = pipe(text=chat, max_new_tokens=5, return_full_text=False)[0]["generated_text"]
    pipe.save_pretrained(Path(output, "pipeline"))
    return {
        "tokens": tokens,
        "answer": answer,
        "video": run_video_example(Path(output, "model"), model, processor),
        "packages": packages_of(config, image_processor, processor, model, pipe.model),
    }


def run_video_example(folder, model, processor):
    """The published example, which imports video_io from the checkpoint."""
    frames = [Image.fromarray(frame) for frame in clip(0, 40, 30, 4)]
    _, metadata = import_video_io(folder).frames_to_data_urls_with_metadata(frames, 1)
    model.video_pruning_rate = 0.75
    options = {"videos_kwargs": {"video_metadata": metadata}, "return_tensors": "pt"}
    inputs = processor(text=["<video>?"], videos=frames, **options)
    inputs = {name: inputs[name] for name in ("pixel_values_videos", "input_ids", "attention_mask")}
    return model.generate(**inputs, max_new_tokens=5)[0].tolist()


def import_video_io(folder):
    sys.path.append(str(folder))
    try:
        return importlib.import_module("video_io")
    finally:
        sys.path.remove(str(folder))
        for name in ("video_io", "image_viewing"):
            sys.modules.pop(name, None)


def use_parse(source, output, **hub):
    page = picture(0, 150, 70)
    loaded = {}
    for kind in ("Config", "ImageProcessor", "Processor", "ModelForImageTextToText", "Model"):
        loaded[kind] = getattr(transformers, f"Auto{kind}").from_pretrained(source, **TRUST, **hub)
    model = loaded["Model"]
    processor = loaded["Processor"]
    ids = model.generate(**processor(page, processor.default_prompt, return_tensors="pt"), max_new_tokens=5)
    model.save_pretrained(Path(output, "model"))
    processor.save_pretrained(Path(output, "model"))

    pipe = transformers.pipeline("image-text-to-text", source, **TRUST, **hub, device="cpu")
    chat = [says("user", {"type": "image", "image": page})]
    piped = pipe(text=chat, max_new_tokens=5, return_tensors=True)[0]["generated_token_ids"]
    pipe.save_pretrained(Path(output, "pipeline"))
    return {"tokens": [ids[0].tolist(), piped.tolist()], "packages": packages_of(*loaded.values(), pipe.model)}


def use_model(source, output, auto="AutoModel", **hub):
    """The class and a result of a model that was saved with no processor."""
    model = getattr(transformers, auto).from_pretrained(source, **TRUST, **hub)
    model.save_pretrained(Path(output, "model"))
    return {"class": type(model).__name__, "result": probe(model)}


@torch.no_grad()
def probe(model):
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)).features[0, -1].tolist()
    return model(torch.arange(10, 30)[None]).logits[0, -1].tolist()


def packages_of(*objects):
    return sorted({type(each).__module__.partition(".")[0] for each in objects})


def run_jobs(jobs):
    """Each job is a function and its arguments. Writes results.json, with the error in place of a job that fails."""
    results = {}
    for name, (function, *arguments) in jobs.items():
        try:
            results[name] = function(*arguments)
        except Exception as error:
            results[name] = f"{type(error).__name__}: {error}"
    Path("results.json").write_text(json.dumps(results))
