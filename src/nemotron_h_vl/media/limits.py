"""How much input the processor takes, and from where."""

from dataclasses import dataclass, fields
from math import inf
from numbers import Integral, Real
from typing import Any


def positive_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be an integer of 1 or more, not {value!r}.")
    return int(value)


def positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < inf:
        raise ValueError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def check_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return value


@dataclass(frozen=True)
class Limits:
    """Each is an option of `from_pretrained`, an attribute of the processor, and an option of a call."""

    # An image is resized to fit the first, and a video is sampled to fit the second.
    max_num_tiles: int = 12
    max_frames: int = 128

    # Input past these is refused.
    max_image_pixels: int = 256_000_000  # of an image or a frame
    max_total_tiles: int = 2048  # tiles and frames in one call, at 3 MB each
    max_prompt_tokens: int = 131_072  # before pruning
    max_download_bytes: int = 1_000_000_000
    download_timeout: float = 300.0  # seconds for one file
    allow_paths_and_urls: bool = True
    max_audio_seconds: float = 7200.0  # of all the sound in one call

    def __post_init__(self) -> None:
        for name in LIMIT_NAMES:
            object.__setattr__(self, name, check_limit(name, getattr(self, name)))

    def enforce(self, name: str, value: int, subject: str, other_way: str = "") -> None:
        """Raises if `value` is over the limit `name`. `subject` starts the message, and gives the value."""
        limit = getattr(self, name)
        if value > limit:
            advice = f"Raise {name}, or {other_way}" if other_way else f"Raise {name}"
            raise ValueError(f"{subject}, and the limit is {limit:,}. {advice}.")

    def enforce_seconds(self, seconds: float, subject: str) -> None:
        """For `max_audio_seconds`. The message goes on from `subject` with the value."""
        if seconds > self.max_audio_seconds:
            raise ValueError(
                f"{subject} {seconds:,.2f} s, and the limit is {self.max_audio_seconds:,g} s. Raise "
                "max_audio_seconds, or cut the sound."
            )


LIMIT_NAMES = tuple(field.name for field in fields(Limits))
FILE_LIMITS = ("max_image_pixels", "max_download_bytes", "download_timeout", "allow_paths_and_urls")


def file_limits(options: dict[str, Any]) -> Limits:
    """For Parse, which has neither tiles nor frames."""
    unknown = options.keys() - FILE_LIMITS
    if unknown:
        raise TypeError(f"{min(unknown)} is not an option. The limits on a file are {', '.join(FILE_LIMITS)}.")
    return Limits(**options)


def check_limit(name: str, value: object) -> object:
    if name == "allow_paths_and_urls":
        return check_switch(name, value)
    if name in ("download_timeout", "max_audio_seconds"):
        return positive_number(name, value)
    return positive_integer(name, value)
