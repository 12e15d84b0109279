"""Ask an OpenAI-compatible server for greedy tokens and their log-probabilities."""

from typing import Any, NamedTuple

from nemotron_h_vl.documents.client import Client

# The penalties are named because a server takes its defaults from the checkpoint.
GREEDY = {"temperature": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": True}
# vLLM's own fields. A server that ignores them gives tokens as text, and only the prompt's length.
WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
Token = int | str


class Step(NamedTuple):
    token: Token
    top: dict[Token, float]


class Answer(NamedTuple):
    prompt_tokens: int
    prompt_token_ids: list[int] | None
    steps: list[Step]


class LogprobClient(Client):
    def ask(self, request: dict[str, Any], top: int) -> Answer:
        return read_answer(self.complete(request | GREEDY | WITH_IDS | {"top_logprobs": top}))


def read_answer(completion: Any) -> Answer:
    """Where several of a step's tokens have the same text, the likeliest counts."""
    try:
        steps = [
            Step(_token(step), {_token(each): each["logprob"] for each in (step, *reversed(step["top_logprobs"]))})
            for step in completion["choices"][0]["logprobs"]["content"]
        ]
        return Answer(completion["usage"]["prompt_tokens"], completion.get("prompt_token_ids"), steps)
    except (LookupError, TypeError) as error:
        raise ValueError(f"The server's answer lacks log-probabilities or token counts: {completion!s:.300}") from error


def _token(entry: dict[str, Any]) -> Token:
    text: str = entry["token"]
    return int(text.removeprefix("token_id:")) if text.startswith("token_id:") else text
