"""Use a checkpoint in every supported way, in a process of its own; test_loading.py judges the results.

python use_checkpoint.py NAME_OR_FOLDER {remote,registered} OUTPUT_FOLDER
"""

import importlib
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image
from support import clip, picture

source, route, output = sys.argv[1], sys.argv[2], Path(sys.argv[3])
if route == "registered":
    import nemotron_h_vl

    nemotron_h_vl.register()
else:
    sys.modules["nemotron_h_vl"] = None  # as if the package were not installed

trust, image, results = {"trust_remote_code": True}, picture(0, 150, 70), {"tokens": []}
config = transformers.AutoConfig.from_pretrained(source, **trust)
image_processor = transformers.AutoImageProcessor.from_pretrained(source, **trust)
processor = transformers.AutoProcessor.from_pretrained(source, **trust)

# As in the scripts for the published model.
messages = [
    {"role": "system", "content": "/no_think"},
    {"role": "user", "content": [{"type": "image", "image": ""}, {"type": "text", "text": "Describe."}]},
]
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
inputs = processor(text=[prompt], images=[image], return_tensors="pt").to("cpu")
for auto in (transformers.AutoModel, transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
    model = auto.from_pretrained(source, **trust, device_map="cpu", torch_dtype=torch.float32).eval()
    tokens = model.generate(
        pixel_values=inputs.pixel_values,
        input_ids=inputs.input_ids,
        attention_mask=inputs.attention_mask,
        max_new_tokens=5,
        do_sample=False,
        eos_token_id=tokenizer.eos_token_id,
    )
    results["tokens"].append(tokens[0].tolist())

# The published video example, which imports video_io from the checkpoint.
processor.save_pretrained(output)
sys.path.append(str(output))
frames = [Image.fromarray(frame) for frame in clip(0, 40, 30, 4)]
_, metadata = importlib.import_module("video_io").frames_to_data_urls_with_metadata(frames, 1)
model.video_pruning_rate = 0.75
inputs = processor(text=["<video>?"], videos=frames, videos_kwargs={"video_metadata": metadata}, return_tensors="pt")
names = ("pixel_values_videos", "input_ids", "attention_mask")
results["video"] = model.generate(**{name: inputs[name] for name in names}, max_new_tokens=5)[0].tolist()

messages[1]["content"][0]["image"] = image
pipe = transformers.pipeline("image-text-to-text", source, **trust, device="cpu")
results["answer"] = pipe(text=messages, max_new_tokens=5, return_full_text=False)[0]["generated_text"]
results["packages"] = {
    type(x).__module__.split(".")[0] for x in (config, image_processor, processor, model, pipe.model)
}
model.save_pretrained(output)
torch.save(results, output / "results.pt")
