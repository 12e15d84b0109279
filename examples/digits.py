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

MOST_INK = 16  # a pixel's value where it is black


def make_row(image_path: str, digit: int) -> dict[str, object]:
    question = [{"type": "image", "image": image_path}, {"type": "text", "text": "Which digit is this?"}]
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": str(digit)}]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    (folder / "images").mkdir(parents=True, exist_ok=True)

    digits = load_digits()
    lines: dict[str, list[str]] = {"train": [], "test": []}
    for index, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        image_path = f"images/{index}.png"
        grey = 255 - ink * 255 / MOST_INK
        Image.fromarray(grey.astype("uint8")).save(folder / image_path)
        split = "test" if index % 5 == 0 else "train"
        lines[split].append(json.dumps(make_row(image_path, digit)) + "\n")
    for split, split_lines in lines.items():
        (folder / f"{split}.jsonl").write_text("".join(split_lines))


if __name__ == "__main__":
    main()
