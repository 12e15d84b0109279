"""Write scikit-learn's handwritten digits as train.jsonl and test.jsonl, for finetune.py.

They are the test set of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, 1998; UCI Machine
Learning Repository, CC BY 4.0): 1,797 pictures of 8 x 8 pixels. Every fifth is held out.

python examples/digits.py FOLDER
"""

import argparse
import json
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, digits = parser.parse_args().folder, load_digits()
    (folder / "images").mkdir(parents=True, exist_ok=True)
    lines: dict[str, list[str]] = {"train": [], "test": []}
    for index, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        name = f"images/{index}.png"
        Image.fromarray((255 - ink * 255 / 16).astype("uint8")).save(folder / name)
        question = [{"type": "image", "image": name}, {"type": "text", "text": "Which digit is this?"}]
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": str(digit)}]
        lines["train" if index % 5 else "test"].append(json.dumps({"messages": messages}) + "\n")
    for split, own in lines.items():
        (folder / f"{split}.jsonl").write_text("".join(own))


if __name__ == "__main__":
    main()
