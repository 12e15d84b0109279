"""Follow one reply of a `Conversation`: pass its pieces on, and end it once nobody listens."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from torch import Tensor, nn
from transformers.generation.streamers import BaseStreamer

from nemotron_h_vl.chat.prefix_cache import History
from nemotron_h_vl.chat.replies import Reply
from nemotron_h_vl.chat.streaming import Delta
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel
from nemotron_h_vl.server.caches import CachePool
from nemotron_h_vl.server.logprobs import Logprobs
from nemotron_h_vl.server.pieces import Listener, Piece


class Turn(BaseStreamer):
    """The conversation's keeper of caches, its streamer and its `on_delta`."""

    def __init__(self, choice: int, pool: CachePool, logprobs: Logprobs | None, listener: Listener) -> None:
        self.pool = pool
        self.logprobs = logprobs
        self.listener = listener
        self.piece = Piece(choice)
        self.has_seen_prompt = False
        self.pruned = 0  # positions of the prompt

    def advance(self, model: MultimodalModel, history: History) -> tuple[NemotronHCache, int]:
        """A prompt can take minutes on a CPU. The hooks go before decoding, which they would keep off a CUDA graph."""
        with ExitStack() as hooks:
            for layer in _layers_of(model):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: self.listener.check()))
            cache, reused = self.pool.advance(model, history)
        self.pruned = cache.get_seq_length() - cache.lengths[0]
        return cache, reused

    def put(self, value: Tensor) -> None:
        self.listener.check()
        ids = value.flatten().tolist()
        if not self.has_seen_prompt:
            self.has_seen_prompt = True
            self.piece.prompt_ids = ids
            return
        if self.piece.prompt_ids is not None:  # not sooner, so that an error up to here still gets its own status
            self.send()
        self.piece.tokens += ids
        if self.logprobs is not None:
            self.piece.logprobs += [self.logprobs.entry(token) for token in ids]

    def end(self) -> None:
        """The last piece waits for the reply."""

    def on_delta(self, delta: Delta) -> None:
        self.piece.delta = delta
        self.send()

    def finish(self, reply: Reply) -> None:
        """As in vLLM, a video's pruned tokens are not counted."""
        self.piece.reply = replace(reply, prompt_tokens=reply.prompt_tokens - self.pruned)
        self.send()

    def send(self) -> None:
        self.listener.send(self.piece)
        self.piece = Piece(self.piece.choice)


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Those of the language model and of every encoder."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        yield from module
        return
    for child in module.children():
        yield from _layers_of(child)
