"""What a checkpoint's safetensors files hold, read without loading a tensor."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

FilePath = str | os.PathLike[str]
# The path of a checkpoint's file of this name, if it has one.
FileFinder = Callable[[str], FilePath | None]


class Header(NamedTuple):
    dtype: str  # in safetensors' words, such as "BF16"
    shape: list[int]


def read_headers(paths: Iterable[FilePath]) -> dict[str, Header]:
    """Of each tensor in these files. Files of another format are passed over."""
    headers = {}
    for path in paths:
        if Path(path).suffix != ".safetensors":
            continue
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                headers[name] = Header(tensor.get_dtype(), tensor.get_shape())
    return headers


def tensor_names(find: FileFinder, variant: str | None = None) -> list[str]:
    """Of a checkpoint in one safetensors file or in shards. For shards, only the index is fetched."""
    tag = f".{variant}" if variant else ""
    whole = find(f"model{tag}.safetensors")
    if whole:
        return list(read_headers([whole]))
    index = find(f"model.safetensors.index{tag}.json")
    if index:
        return list(json.loads(Path(index).read_bytes())["weight_map"])
    return []
