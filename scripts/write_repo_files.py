"""Write the 12B model's JSON files from the classes' defaults, and copy the chat template beside them.

python scripts/write_repo_files.py [FOLDER]
"""

import shutil
import sys
from pathlib import Path

import torch
from transformers import GenerationConfig

from nemotron_h_vl import NemotronH_Nano_VL_V2, NemotronH_Nano_VL_V2_Config, NemotronNanoVLV2ImageProcessor

ROOT = Path(__file__).parents[1]
TEMPLATE = ROOT / "src" / "nemotron_h_vl" / "nano" / "chat_template.jinja"


def write(folder: Path) -> None:
    config = NemotronH_Nano_VL_V2_Config(architectures=[NemotronH_Nano_VL_V2.__name__])
    language = config.llm_config
    for part in (config, language, config.vision_config):
        part.dtype = torch.bfloat16
    config.to_json_file(folder / "config.json")
    NemotronNanoVLV2ImageProcessor().to_json_file(folder / "preprocessor_config.json")
    tokens = {name: getattr(language, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    GenerationConfig(**tokens).to_json_file(folder / "generation_config.json")
    shutil.copyfile(TEMPLATE, folder / TEMPLATE.name)


if __name__ == "__main__":
    write(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT)
