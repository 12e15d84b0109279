"""Differences between the supported releases of transformers."""

import dataclasses
from typing import Any

from transformers import image_utils
from transformers.modeling_outputs import CausalLMOutputWithPast

OUTPUT_FIELDS = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
# What `generate` and the output classes call the cache. A `forward` has to accept both names.
CACHE_NAME = "cache" if "cache" in OUTPUT_FIELDS else "past_key_values"

# The HTTP library that transformers fetches images with, which is httpx or its successor.
httpx: Any = vars(image_utils)["httpx"]
