"""Ask a checkpoint about a photograph, in a process of its own, and print the ids and the answer as JSON.

python describe_photograph.py FOLDER {remote,registered} PHOTOGRAPH QUESTION
"""

import json
import sys

import transformers

folder, route, photograph, question = sys.argv[1:]
if route == "registered":
    import nemotron_h_vl

    nemotron_h_vl.register()
else:
    sys.modules["nemotron_h_vl"] = None  # as if the package were not installed

is_remote = route == "remote"
processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=is_remote)
model = transformers.AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=is_remote)
content = [{"type": "image", "image": photograph}, {"type": "text", "text": question}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
output = model.generate(**inputs, max_new_tokens=8)
new_ids = output[0, inputs.input_ids.shape[1] :].tolist()
result = {
    "prompt_ids": inputs.input_ids[0].tolist(),
    "new_ids": new_ids,
    "answer": processor.decode(new_ids, skip_special_tokens=True),
    "packages": [type(part).__module__.partition(".")[0] for part in (processor, model)],
}
print(json.dumps(result))
