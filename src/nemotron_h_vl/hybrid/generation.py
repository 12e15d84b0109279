"""`generate` for a model on the hybrid stack, which may continue a cache."""

from typing import Any

from nemotron_h_vl.decoding.generation import DecodingMixin
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hf.generation import mark_as_callers
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.layers.cache import given_cache


class HybridGenerationMixin(DecodingMixin):
    def new_cache(self) -> NemotronHCache:
        return NemotronHCache(self.config)

    def generate(
        self,
        *args: Any,
        past_key_values: NemotronHCache | None = None,
        cache: NemotronHCache | None = None,
        _discard_cache: bool = False,
        **kwargs: Any,
    ) -> Any:
        """With `_discard_cache`, the caller gives the cache away. That saves a copy, and a wait for each token."""
        given = given_cache(NemotronHCache, past_key_values, cache)
        if given is not None:
            mark_as_callers(given, not _discard_cache)
            kwargs[CACHE_NAME] = given
        return super().generate(*args, **kwargs)
