"""Checks and repairs that several configs share."""

from collections.abc import Iterable, Mapping
from typing import Any


def check_fixed(settings: object, options: Mapping[str, object]) -> None:
    """For published keys that have one supported value."""
    for name, supported in options.items():
        value = getattr(settings, name, supported)
        if value != supported:
            raise ValueError(f"{name} is {value!r}; only {supported!r} is supported.")


def check_multiple(settings: object, whole_name: str, part_name: str) -> None:
    whole = getattr(settings, whole_name)
    part = getattr(settings, part_name)
    if whole % part:
        raise ValueError(f"{whole_name}, {whole}, is not a multiple of {part_name}, {part}.")


def share_dtype(saved: dict[str, Any], parts: Iterable[str]) -> None:
    """After `model.to(dtype)`, saving updates only the dtype of the outer config."""
    for part in parts:
        saved[part]["dtype"] = saved["dtype"] or saved[part]["dtype"]
