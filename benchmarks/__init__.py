"""Benchmarks of this checkout. `python -m benchmarks` lists them."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# Measure the code beside this package, whether another copy is installed or none.
sys.path.insert(0, str(ROOT / "src"))
