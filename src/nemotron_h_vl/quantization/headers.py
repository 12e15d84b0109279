"""What a checkpoint's files hold, read without loading a tensor. A damaged file is refused by name."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

FilePath = str | os.PathLike[str]
# The path of a checkpoint's file of this name, if it has one.
FileFinder = Callable[[str], FilePath | None]

LFS_POINTER_START = b"version https://git-lfs"


class Header(NamedTuple):
    dtype: str  # in safetensors' words, such as "BF16"
    shape: list[int]


def read_headers(paths: Iterable[FilePath]) -> dict[str, Header]:
    """Of each tensor in these files. Files of another format are passed over."""
    headers = {}
    for path in paths:
        if Path(path).suffix != ".safetensors":
            continue
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(name)
                    headers[name] = Header(tensor.get_dtype(), tensor.get_shape())
        except (OSError, SafetensorError) as error:
            raise damaged(path, error) from error
    return headers


def read_json(path: FilePath) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(path, error) from error
    if not isinstance(content, dict):
        raise damaged(path, "it holds no JSON object")
    return content


def read_weight_map(index: FilePath) -> dict[str, str]:
    """The shard that holds each tensor."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise damaged(index, "it has no weight_map from tensors to files")
    return weight_map


def damaged(path: FilePath, cause: object) -> OSError:
    """The error for a file of a checkpoint that could not be read."""
    if not Path(path).exists():
        return FileNotFoundError(f"{path} is missing. The download may be incomplete: fetch the file again.")
    with Path(path).open("rb") as file:
        if file.read(len(LFS_POINTER_START)) == LFS_POINTER_START:
            return OSError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its folder.")
    return OSError(f"{path} is cut off or damaged ({cause}). It may be incomplete: delete it, and fetch it again.")


def tensor_names(find: FileFinder, variant: str | None = None) -> list[str]:
    """Of a checkpoint in one safetensors file or in shards. For shards, only the index is fetched."""
    tag = f".{variant}" if variant else ""
    whole = find(f"model{tag}.safetensors")
    if whole:
        return list(read_headers([whole]))
    index = find(f"model.safetensors.index{tag}.json")
    if index:
        return list(read_weight_map(index))
    return []
