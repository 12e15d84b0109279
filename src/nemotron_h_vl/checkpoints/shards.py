"""Write a stream of tensors as a checkpoint's safetensors files, holding one file's worth at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from nemotron_h_vl.checkpoints.finding import WEIGHTS_FILE, WEIGHTS_INDEX

SHARD_BYTES = 2 * 10**9


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    written: list[list[str]] = []  # the names in each file
    total_size = 0
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        _save(shard, folder / str(len(written)))
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        shard[name] = tensor.contiguous()
        total_size += tensor.nbytes
    flush()

    # A shard's name holds their number, which is known only now.
    if len(written) == 1:
        (folder / "0").rename(folder / WEIGHTS_FILE)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(written):
        file = f"model-{number + 1:05}-of-{len(written):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors lets only the owner read what it writes, and a server may run as another user."""
    path.touch()
    usual_mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(usual_mode)
