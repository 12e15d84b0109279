"""Use a Parse checkpoint in a process of its own; test_parse_loading.py judges the results.

python use_parse_checkpoint.py NAME_OR_FOLDER {remote,registered} OUTPUT_FOLDER
"""

import sys

import torch
import transformers
from support import picture, says

source, route, output = sys.argv[1:]
if route == "registered":
    import nemotron_h_vl

    nemotron_h_vl.register()
else:
    sys.modules["nemotron_h_vl"] = None  # as if the package were not installed

trust, page = {"trust_remote_code": True}, picture(0, 150, 70)
kinds = ("Config", "ImageProcessor", "Processor", "ModelForImageTextToText", "Model")
*_, processor, _, model = loaded = [
    getattr(transformers, f"Auto{kind}").from_pretrained(source, **trust) for kind in kinds
]
tokens = model.generate(**processor(page, processor.default_prompt, return_tensors="pt"), max_new_tokens=5)
pipe = transformers.pipeline("image-text-to-text", source, **trust, device="cpu")
chat = [says("user", {"type": "image", "image": page})]
piped = pipe(text=chat, max_new_tokens=5, return_tensors=True)[0]["generated_token_ids"]

model.save_pretrained(output)
processor.save_pretrained(output)
packages = {type(each).__module__.split(".")[0] for each in (*loaded, pipe.model)}
torch.save({"tokens": [tokens[0].tolist(), piped.tolist()], "packages": packages}, f"{output}/results.pt")
