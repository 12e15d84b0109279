"""Check that a prompt has as many placeholders as it has media, and expand each one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from nemotron_h_vl.media.images import Images, each_image
from nemotron_h_vl.media.videos import Videos, each_video, is_video

Item = TypeVar("Item")


def check_image_placeholders(prompts: Sequence[str], token: str, images: Images) -> None:
    """`images` has a list for each prompt, or is flat."""
    if isinstance(images, list | tuple) and any(_is_list_or_none(row) for row in images):
        check_each_prompt(prompts, token, "image", [_count(each_image(row)) for row in images])
    else:
        check_all_prompts(prompts, token, "image", _count(each_image(images)))


def check_video_placeholders(prompts: Sequence[str], token: str, videos: Videos) -> None:
    """`videos` has a list for each prompt, or is flat. A list of frames is one video."""
    if isinstance(videos, list | tuple) and any(_is_list_or_none(row) and not is_video(row) for row in videos):
        check_each_prompt(prompts, token, "video", [_count(each_video(row)) for row in videos])
    else:
        check_all_prompts(prompts, token, "video", _count(each_video(videos)))


def arrange(prompts: Sequence[str], items: Mapping[str, Iterable[Item]]) -> list[list[Item]]:
    """From the items of each placeholder, those of each prompt, in the order in which it names them."""
    remaining = {token: iter(each) for token, each in items.items()}
    pattern = re.compile("|".join(re.escape(token) for token in items))
    return [[next(remaining[token]) for token in pattern.findall(prompt)] for prompt in prompts]


def expand_placeholders(prompts: Sequence[str], replacements: Mapping[str, Iterable[str]]) -> list[str]:
    """Over the whole batch, the n-th occurrence of each placeholder becomes its n-th replacement."""
    remaining = {token: iter(texts) for token, texts in replacements.items()}
    pattern = re.compile("|".join(re.escape(token) for token in replacements))
    return [pattern.sub(lambda match: next(remaining[match[0]]), prompt) for prompt in prompts]


def _is_list_or_none(value: object) -> bool:
    return value is None or isinstance(value, list | tuple)


def _count(items: Iterable[object]) -> int:
    return sum(1 for _ in items)


def check_each_prompt(prompts: Sequence[str], token: str, kind: str, counts: Sequence[int]) -> None:
    if len(counts) != len(prompts):
        raise ValueError(f"There are {len(prompts)} prompts but {len(counts)} lists of {kind}s. Give one list each.")
    for row, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
        if prompt.count(token) != count:
            raise ValueError(f"Prompt {row} has {prompt.count(token)} {token} placeholder(s) but {count} {kind}(s).")


def check_all_prompts(prompts: Sequence[str], token: str, kind: str, count: int) -> None:
    placeholders = sum(prompt.count(token) for prompt in prompts)
    if placeholders != count:
        raise ValueError(f"The text has {placeholders} {token} placeholder(s) but {count} {kind}(s).")
