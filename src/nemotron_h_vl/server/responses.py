"""The pieces of an answer -> OpenAI's chunks, or its whole completion."""

import json
import logging
import secrets
import time
from collections.abc import Sequence
from typing import Any

from nemotron_h_vl.chat.replies import Reply, ToolCall
from nemotron_h_vl.server.pieces import Piece
from nemotron_h_vl.server.requests import ChatRequest

logger = logging.getLogger(__name__)

JsonObject = dict[str, Any]


class Completion:
    def __init__(self, request: ChatRequest, model_name: str) -> None:
        self.request = request
        self.header = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_name}
        self.start = time.perf_counter()

    def whole(self, pieces: Sequence[Piece]) -> JsonObject:
        choices = []
        for last in pieces:
            if last.reply is not None:
                own = [piece for piece in pieces if piece.choice == last.choice]
                choices.append(self._choice(own) | {"message": _message(last.reply)})
        fields = {"object": "chat.completion", "choices": choices, "usage": usage(pieces)}
        return self.header | fields | self._prompt(pieces[0])

    def chunk(self, piece: Piece) -> JsonObject:
        delta: JsonObject = {}
        if piece.prompt_ids is not None:
            delta = {"role": "assistant", "content": ""}
        if piece.delta.reasoning:
            delta |= _reasoning(piece.delta.reasoning)
        if piece.delta.answer:
            delta["content"] = piece.delta.answer
        if piece.reply is not None and piece.reply.tool_calls:
            calls = enumerate(piece.reply.tool_calls)
            delta["tool_calls"] = [{"index": index} | _tool_call(call) for index, call in calls]
        choices = [self._choice([piece]) | {"delta": delta}]
        return self.header | {"object": "chat.completion.chunk", "choices": choices} | self._prompt(piece)

    def usage_chunk(self, pieces: Sequence[Piece]) -> JsonObject:
        return self.header | {"object": "chat.completion.chunk", "choices": [], "usage": usage(pieces)}

    def log(self, pieces: Sequence[Piece]) -> None:
        counts = usage(pieces)
        cached = counts["prompt_tokens_details"]["cached_tokens"]
        seconds = time.perf_counter() - self.start
        line = "200  %d prompt tokens, %d of them cached; %d new; %.1f s"
        logger.info(line, counts["prompt_tokens"], cached, counts["completion_tokens"], seconds)

    def _choice(self, pieces: Sequence[Piece]) -> JsonObject:
        reply = pieces[-1].reply
        choice: JsonObject = {"index": pieces[-1].choice, "logprobs": None, "finish_reason": None}
        if reply is not None:
            choice |= {"finish_reason": _finish_reason(reply), "stop_reason": reply.stopped_by}
        if self.request.logprobs:
            choice["logprobs"] = {"content": [entry for piece in pieces for entry in piece.logprobs]}
        if self.request.return_token_ids:
            choice["token_ids"] = [token for piece in pieces for token in piece.tokens]
        return choice

    def _prompt(self, piece: Piece) -> JsonObject:
        is_wanted = self.request.return_token_ids and piece.prompt_ids is not None
        return {"prompt_token_ids": piece.prompt_ids} if is_wanted else {}


def usage(pieces: Sequence[Piece]) -> JsonObject:
    """The prompt counts once, however many choices there are."""
    replies = [piece.reply for piece in pieces if piece.reply is not None]
    completion_tokens = sum(reply.completion_tokens for reply in replies)
    return {
        "prompt_tokens": replies[0].prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": replies[0].prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": replies[0].reused_tokens},
    }


def _message(reply: Reply) -> JsonObject:
    message = {"role": "assistant", "content": reply.answer, "refusal": None, **_reasoning(reply.reasoning)}
    if not reply.tool_calls:
        return message
    return message | {"content": reply.answer or None, "tool_calls": [_tool_call(call) for call in reply.tool_calls]}


def _reasoning(text: str | None) -> JsonObject:
    """vLLM's name for it, and its earlier one, which many clients still read."""
    return {"reasoning": text, "reasoning_content": text}


def _tool_call(call: ToolCall) -> JsonObject:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _finish_reason(reply: Reply) -> str:
    if not reply.finished and reply.stopped_by is None:
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"
