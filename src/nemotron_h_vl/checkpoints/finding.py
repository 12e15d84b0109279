"""Turn the name of a checkpoint or an adapter into a folder. Only data files are downloaded, never code.

`argument` is what the user calls that name, such as "--model". It appears only in error messages.
"""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig

from nemotron_h_vl.demo import CHECKPOINT

MODEL_ARGUMENT = "--model"
SETTINGS_FILES = ("*.json", "*.jinja")


def find_checkpoint(name: str, argument: str, *patterns: str) -> Path:
    """As `find_folder`, and "demo" names the toy model in this package."""
    if name == "demo":
        return CHECKPOINT
    return find_folder(name, argument, *patterns)


def find_folder(name: str, argument: str, *patterns: str) -> Path:
    """A local folder as it is. Of a repo, the settings and the files that match `patterns` are downloaded."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    is_path = folder.exists() or folder.is_absolute() or name.startswith(".")
    if not is_path and name.count("/") == 1:
        return _download(name, argument, [*SETTINGS_FILES, *patterns])
    if argument == MODEL_ARGUMENT:
        raise FileNotFoundError(f"{argument} {name} is not a folder, a repo id such as owner/name, or 'demo'.")
    raise FileNotFoundError(f"{argument} {name} is not a folder or a repo id.")


def read_config(folder: Path) -> dict[str, Any]:
    """The content of config.json."""
    if not (folder / "config.json").is_file():
        message = f"{folder} holds no checkpoint: it has no config.json."
        if (folder / "adapter_config.json").is_file():
            message += f" It holds an adapter: merge that with `nemotron-h-vl export MODEL merged --adapter {folder}`."
        raise FileNotFoundError(message)
    config, _ = PreTrainedConfig.get_config_dict(folder)
    return config


def _download(repo_id: str, argument: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(repo_id, allow_patterns=patterns))
    except Exception as error:  # the HTTP library, and so the error's class, depends on the hub's release
        cause = " ".join(str(error).split())[:200]
        demo_advice = f", or try the toy model with {argument} demo" if argument == MODEL_ARGUMENT else ""
        raise OSError(
            f"{repo_id} cannot be downloaded ({type(error).__name__}: {cause}).\n"
            "Check the name, the connection and the free disk space; a private or gated repo needs `hf auth login`. "
            f"Or pass {argument} a folder that holds the files{demo_advice}."
        ) from error
