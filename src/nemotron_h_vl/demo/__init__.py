"""A toy checkpoint of the real architecture, which answers questions on coloured shapes."""

from pathlib import Path

CHECKPOINT = Path(__file__).with_name("checkpoint")
SCENE = Path(__file__).with_name("scene.png")
