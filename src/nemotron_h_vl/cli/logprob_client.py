"""Ask an OpenAI-compatible server for greedy tokens and their log-probabilities."""

from typing import NamedTuple

from nemotron_h_vl.client.openai import Client, JsonObject

# The penalties are named because a server takes its defaults from the checkpoint.
GREEDY = {"temperature": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": True}
# vLLM's own fields. A server that ignores them gives tokens as text, and only the prompt's length.
WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
ID_PREFIX = "token_id:"

Token = int | str  # its id, or failing that its text


class Step(NamedTuple):
    token: Token
    top: dict[Token, float]  # the log-probabilities of the likeliest tokens


class Answer(NamedTuple):
    prompt_tokens: int
    prompt_token_ids: list[int] | None
    steps: list[Step]


class LogprobClient(Client):
    def ask(self, request: JsonObject, top: int) -> Answer:
        completion = self.complete({**request, **GREEDY, **WITH_IDS, "top_logprobs": top})
        return read_answer(completion)


def read_answer(completion: JsonObject) -> Answer:
    try:
        entries = completion["choices"][0]["logprobs"]["content"]
        steps = [_read_step(entry) for entry in entries]
        return Answer(completion["usage"]["prompt_tokens"], completion.get("prompt_token_ids"), steps)
    except (LookupError, TypeError) as error:
        raise ValueError(f"The server's answer lacks log-probabilities or token counts: {completion!s:.300}") from error


def _read_step(entry: JsonObject) -> Step:
    token = _read_token(entry)
    top = {token: entry["logprob"]}
    for candidate in reversed(entry["top_logprobs"]):  # where several have the same text, the likeliest counts
        top[_read_token(candidate)] = candidate["logprob"]
    return Step(token, top)


def _read_token(entry: JsonObject) -> Token:
    text: str = entry["token"]
    if text.startswith(ID_PREFIX):
        return int(text.removeprefix(ID_PREFIX))
    return text
