"""What whoever starts the server decides. Nothing here imports torch, so that --help is quick."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Settings:
    model_name: str
    model_root: str | None = None  # what was loaded under that name
    host: str = "127.0.0.1"

    api_key: str | None = None
    allowed_hosts: Sequence[str] = ()  # in the Host header, beside this machine's own names
    allowed_folders: Sequence[Path] = ()
    allow_urls: bool = False

    max_body_bytes: int = 100_000_000
    max_queue: int = 16  # requests that wait, beside the one that runs
    max_cache_bytes: int = 2_000_000_000
    max_new_tokens: int = 16_384  # for a request that sets none

    processor_options: Mapping[str, Any] = field(default_factory=dict)
    video_pruning_rate: float | None = None


def is_loopback(host: str) -> bool:
    """Any other name may resolve to anything, now or later."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
