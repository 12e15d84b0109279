"""`nemotron-h-vl compare`: hold a server's answers to those that `reference` recorded."""

from argparse import Namespace
from typing import NamedTuple

from nemotron_h_vl.cli.arguments import Options
from nemotron_h_vl.cli.logprob_client import Answer, LogprobClient, Step, Token
from nemotron_h_vl.cli.records import Candidate, Record, read_records


class Verdict(NamedTuple):
    passes: bool
    text: str


def run(args: Namespace, options: Options) -> None:
    records = read_records(args.reference)
    client = LogprobClient(args.url, args.served_model_name, args.timeout)
    failed = []
    for record in records:
        verdict = _check_on_server(record, client, args.tolerance)
        status = "ok  " if verdict.passes else "FAIL"
        print(f"{status}  {record['name']}: {verdict.text}", flush=True)
        if not verdict.passes:
            failed.append(record)
    if failed:
        hint = "" if failed[0]["for_vllm"] else " For vLLM, record the reference with --for-vllm."
        raise ValueError(f"{len(failed)} of {len(records)} cases failed.{hint}")


def _check_on_server(record: Record, client: LogprobClient, tolerance: float) -> Verdict:
    try:
        answer = client.ask(record["request"], top=len(record["top_logprobs"][0]))
    except OSError as error:
        return Verdict(False, str(error))
    return judge(record, answer, tolerance)


def judge(record: Record, answer: Answer, tolerance: float) -> Verdict:
    """Steps are compared up to the first different token. After it, the two sides continue different texts."""
    difference = _prompt_difference(record, answer)
    if difference:
        return Verdict(False, difference)

    tokens = record["token_ids"]
    largest_gap = 0.0
    steps = zip(tokens, record["top_logprobs"], answer.steps, strict=False)
    for number, (token, candidates, served_step) in enumerate(steps, 1):
        ours = Step(token, {token_id: logprob for token_id, logprob, _ in candidates})
        theirs = _with_ids(served_step, candidates)
        for candidate, our_logprob in ours.top.items():
            if candidate not in theirs.top:
                continue
            their_logprob = theirs.top[candidate]
            gap = abs(our_logprob - their_logprob)
            if not gap <= tolerance:  # so that NaN fails
                return Verdict(
                    False,
                    f"at step {number}, {_show(candidate, candidates)} has log-probability {our_logprob:.5g} in the "
                    f"reference and {their_logprob:.5g} on the server; the tolerance is {tolerance:g}",
                )
            largest_gap = max(largest_gap, gap)
        if ours.token != theirs.token:
            is_close, text = _judge_different_tokens(ours, theirs, candidates)
            return Verdict(is_close, f"at step {number}, {text}; log-probabilities within {largest_gap:.2g} so far")

    if len(answer.steps) != len(tokens):
        return Verdict(False, f"the reference ends after {len(tokens)} tokens, and the server {len(answer.steps)}")
    return Verdict(True, f"the same {len(tokens)} tokens; log-probabilities within {largest_gap:.2g}")


def _judge_different_tokens(ours: Step, theirs: Step, candidates: list[Candidate]) -> Verdict:
    """Rounding can swap two likely tokens, so it is enough that each side's choice is among the other's likeliest."""
    is_close = ours.token in theirs.top and theirs.token in ours.top
    each = "each" if is_close else "not each"
    return Verdict(
        is_close,
        f"the reference has {_show(ours.token, candidates)} and the server {_show(theirs.token, candidates)}, "
        f"{each} in the other's top {len(candidates)}",
    )


def _prompt_difference(record: Record, answer: Answer) -> str | None:
    found = []
    if answer.prompt_tokens != record["prompt_tokens"]:
        found.append(f"has {record['prompt_tokens']} tokens in the reference and {answer.prompt_tokens} on the server")
    # When vLLM prunes, it reports the right number of ids in another order.
    is_pruned = record["prompt_tokens"] != len(record["prompt_token_ids"])
    if answer.prompt_token_ids is not None and not is_pruned:
        ours = _frames_as_images(record["prompt_token_ids"], record)
        theirs = _frames_as_images(answer.prompt_token_ids, record)
        if ours != theirs:
            start = _common_length(ours, theirs)
            shown = slice(start, start + 5)
            found.append(f"first differs at position {start}: {ours[shown]} and {theirs[shown]}")
    if not found:
        return None
    return "the prompt " + ", and ".join(found)


def _frames_as_images(ids: list[int], record: Record) -> list[int]:
    """vLLM writes a video's frames with `<image>`."""
    return [record["image_token_id"] if token == record["video_token_id"] else token for token in ids]


def _common_length(ours: list[int], theirs: list[int]) -> int:
    for index, (our_id, their_id) in enumerate(zip(ours, theirs, strict=False)):
        if our_id != their_id:
            return index
    return min(len(ours), len(theirs))


def _with_ids(step: Step, candidates: list[Candidate]) -> Step:
    """A token that came as text gets the id of the likeliest recorded one with that text."""
    id_of: dict[Token, Token] = {text: token_id for token_id, _, text in reversed(candidates)}
    top = {id_of.get(token, token): logprob for token, logprob in step.top.items()}
    return Step(id_of.get(step.token, step.token), top)


def _show(token: Token, candidates: list[Candidate]) -> str:
    for token_id, _, text in candidates:
        if token_id == token:
            return f"{token} ({text!r})"
    return repr(token)
