"""Draw docs/pruning.png: python scripts/draw_readme_picture.py"""

import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from nemotron_h_vl.cli.main import main


def draw_frame(number: int) -> Image.Image:
    frame = Image.new("RGB", (360, 360), (245, 243, 235))
    canvas = ImageDraw.Draw(frame)
    canvas.rectangle((135, 15, 225, 105), (35, 70, 225))
    canvas.circle((55 + 36 * number, 300), 48, (225, 35, 35))
    return frame


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for number in range(8):
            draw_frame(number).save(Path(folder, f"frame{number}.png"))
        output = Path(__file__).parents[1] / "docs" / "pruning.png"
        main(["tiles", folder, "--fps=2", "--model=demo", "--video-pruning-rate=0.65", f"--output={output}"])
