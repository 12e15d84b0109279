"""`nemotron-h-vl compare`: hold a server's answers to those that `reference` recorded."""

from argparse import Namespace
from typing import Any, NamedTuple

from nemotron_h_vl.cli.json_lines import read_objects
from nemotron_h_vl.cli.logprob_client import Answer, LogprobClient, Step, Token

RECORD_KEYS = {"name", "request", "for_vllm", "image_token_id", "video_token_id"}
RECORD_KEYS |= {"prompt_tokens", "prompt_token_ids", "token_ids", "top_logprobs"}


class Verdict(NamedTuple):
    passes: bool
    text: str


def run(args: Namespace, options: dict[str, Any]) -> None:
    records = read_objects(args.reference)
    for line, record in records.items():
        if missing := RECORD_KEYS - record.keys():
            raise ValueError(
                f"{args.reference}, line {line} has no {min(missing)!r}. Give a file that `nemotron-h-vl reference` "
                "wrote."
            )
    server, failed = LogprobClient(args.url, args.served_model_name, args.timeout), []
    for record in records.values():
        try:
            verdict = judge(record, server.ask(record["request"], len(record["top_logprobs"][0])), args.tolerance)
        except OSError as error:
            verdict = Verdict(False, str(error))
        print(f"{'ok  ' if verdict.passes else 'FAIL'}  {record['name']}: {verdict.text}", flush=True)
        failed += [] if verdict.passes else [record]
    if failed:
        hint = "" if failed[0]["for_vllm"] else " For vLLM, record the reference with --for-vllm."
        raise ValueError(f"{len(failed)} of {len(records)} cases failed.{hint}")


def judge(record: dict[str, Any], answer: Answer, tolerance: float) -> Verdict:
    """Steps are compared up to the first different token. After it, the two sides continue different texts."""
    if difference := _prompt_difference(record, answer):
        return Verdict(False, difference)
    tokens, worst = record["token_ids"], 0.0
    for index, (token, best, served) in enumerate(zip(tokens, record["top_logprobs"], answer.steps, strict=False)):
        ours = Step(token, {id_: logprob for id_, logprob, _ in best})
        theirs, texts = _with_ids(served, best), {id_: text for id_, _, text in best}
        for shared in (id_ for id_ in ours.top if id_ in theirs.top):
            here, there = ours.top[shared], theirs.top[shared]
            if not abs(here - there) <= tolerance:
                return Verdict(
                    False,
                    f"at step {index + 1}, {_show(shared, texts)} has log-probability {here:.5g} in the reference and "
                    f"{there:.5g} on the server; the tolerance is {tolerance:g}",
                )
            worst = max(worst, abs(here - there))
        if ours.token != theirs.token:
            is_close = ours.token in theirs.top and theirs.token in ours.top
            return Verdict(
                is_close,
                f"at step {index + 1}, the reference has {_show(ours.token, texts)} and the server "
                f"{_show(theirs.token, texts)}, {'each' if is_close else 'not each'} in the other's top {len(best)}; "
                f"log-probabilities within {worst:.2g} so far",
            )
    if len(answer.steps) != len(tokens):
        return Verdict(False, f"the reference ends after {len(tokens)} tokens, and the server {len(answer.steps)}")
    return Verdict(True, f"the same {len(tokens)} tokens; log-probabilities within {worst:.2g}")


def _prompt_difference(record: dict[str, Any], answer: Answer) -> str | None:
    """vLLM writes frames with `<image>`. When it prunes, it reports the right number of ids in another order."""
    found = []
    if answer.prompt_tokens != record["prompt_tokens"]:
        found.append(f"has {record['prompt_tokens']} tokens in the reference and {answer.prompt_tokens} on the server")
    if answer.prompt_token_ids is not None and record["prompt_tokens"] == len(record["prompt_token_ids"]):
        ours, theirs = (
            [record["image_token_id"] if id_ == record["video_token_id"] else id_ for id_ in ids]
            for ids in (record["prompt_token_ids"], answer.prompt_token_ids)
        )
        if ours != theirs:
            index = next(i for i in range(len(ours) + 1) if ours[i : i + 1] != theirs[i : i + 1])
            found.append(
                f"first differs at position {index}: {ours[index : index + 5]} and {theirs[index : index + 5]}"
            )
    return f"the prompt {', and '.join(found)}" if found else None


def _with_ids(step: Step, best: list[Any]) -> Step:
    """A token that came as text gets the id of the likeliest recorded one with that text."""
    ids: dict[Token, Token] = {text: id_ for id_, _, text in reversed(best)}
    return Step(ids.get(step.token, step.token), {ids.get(token, token): value for token, value in step.top.items()})


def _show(token: Token, texts: dict[Token, str]) -> str:
    return f"{token} ({texts[token]!r})" if token in texts else repr(token)
