"""A line of the file that `reference` writes and `compare` reads."""

from pathlib import Path
from typing import TypedDict, cast

from nemotron_h_vl.cli.json_lines import read_objects
from nemotron_h_vl.client.openai import JsonObject

Candidate = tuple[int, float, str]  # a token's id, log-probability and text


class Record(TypedDict):
    name: str
    for_vllm: bool
    image_token_id: int
    video_token_id: int
    prompt_tokens: int  # after pruning
    prompt_token_ids: list[int]  # before pruning
    token_ids: list[int]
    top_logprobs: list[list[Candidate]]  # for each step, with the likeliest first
    request: JsonObject


def read_records(path: Path) -> list[Record]:
    records = []
    for line, saved in read_objects(path).items():
        missing = Record.__annotations__.keys() - saved.keys()
        if missing:
            raise ValueError(
                f"{path}, line {line} has no {min(missing)!r}. Give a file that `nemotron-h-vl reference` wrote."
            )
        records.append(cast(Record, saved))
    return records
