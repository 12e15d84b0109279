"""Write a small task for lmms-eval, with DocVQA's columns and its metric: questions on drawn shapes.

python examples/shapes_task.py FOLDER
"""

import argparse
import json
from pathlib import Path
from random import Random

from nemotron_h_vl.demo.scenes import make_examples

QUESTIONS = 40
TASK = """\
task: shapes
dataset_path: imagefolder
dataset_kwargs:
  data_dir: {data}
test_split: train
output_type: generate_until
doc_to_visual: image
doc_to_text: question
doc_to_target: answers
generation_kwargs:
  max_new_tokens: 32
  temperature: 0
metric_list:
  - metric: anls
    aggregation: mean
    higher_is_better: true
"""


def write_task(folder: Path) -> None:
    data = folder / "data"
    data.mkdir(parents=True, exist_ok=True)
    rng = Random("evaluation")
    lines = []
    for index in range(QUESTIONS):
        example = make_examples(rng, 1, topics=("colour", "shape"))[0]
        example.image.save(data / f"{index}.png")
        row = {"file_name": f"{index}.png", "question": example.question, "answers": [example.answer]}
        lines.append(json.dumps(row) + "\n")
    (data / "metadata.jsonl").write_text("".join(lines), encoding="utf-8")
    (folder / "shapes.yaml").write_text(TASK.format(data=json.dumps(str(data.resolve()))), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_task(parser.parse_args().folder)
