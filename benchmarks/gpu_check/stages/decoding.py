"""The whole model's decoding speed by every route, and its first token."""

from transformers import PreTrainedModel

from benchmarks.common.generation import SETTLING_STEPS, Stopwatch
from benchmarks.common.inputs import QUESTION, random_ids
from benchmarks.common.measure import peak_bytes
from benchmarks.gpu_check import targets
from benchmarks.gpu_check.comparing import check_against_eager
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.kept_graph import check_graph_is_kept, report_replay
from benchmarks.gpu_check.limits import NanoLimits
from benchmarks.gpu_check.workload import EAGER, Inputs, Workload, picture, workload_of
from nemotron_h_vl import Conversation, NemotronH_Nano_VL_V2
from nemotron_h_vl.decoding.graph_slot import slot_of

BATCH = 32


def one_row(job: Job) -> None:
    work = workload_of(job)
    model = work.nano()
    limits = NanoLimits(model, job.machine)
    limit = limits.tokens_a_second(1, work.context)
    text = {"input_ids": random_ids(1, work.context, work.device)}

    def report(name: str, seconds: float) -> None:
        job.figure(name, 1 / seconds, "tokens/s", limit)

    report(targets.GENERATE, work.seconds_a_step(model, text, work.steps, **work.default_path))
    captures = slot_of(model).captures
    inputs = work.picture_inputs()
    first_token = work.seconds_to_first_token(model, inputs, **work.default_path)
    least = limits.first_token_seconds(len(inputs["pixel_values"]), inputs["input_ids"].shape[1])
    job.figure(targets.FIRST_TOKEN, first_token * 1e3, "ms", least * 1e3)

    check_against_eager(job, "The whole model equals eager", model, text)
    check_graph_is_kept(job, "The whole model", model, captures)
    report_replay(job, "Decoding", model, limit)
    report(targets.STREAMED, seconds_a_streamed_step(work, model, text))
    report(targets.CONVERSATION, seconds_a_reply_token(work, model))
    report("Decoding, eager", work.seconds_a_step(model, text, work.slow_steps, **EAGER))
    job.figure("Read for a token", limits.bytes_a_step(1, work.context) / 1e9, "GB")
    job.figure("Peak memory, batch 1", peak_bytes(work.device) / 1e9, "GB", limits.memory(work.context) / 1e9)


def many_rows(job: Job) -> None:
    work = workload_of(job)
    model = work.nano()
    limit = NanoLimits(model, job.machine).tokens_a_second(BATCH, work.context)
    text = {"input_ids": random_ids(BATCH, work.context, work.device)}
    # More steps, to outweigh the noise in the time of so long a prefill.
    seconds = work.seconds_a_step(model, text, 2 * work.steps, **work.default_path)
    job.figure(targets.BATCH, BATCH / seconds, "tokens/s", limit)
    report_replay(job, targets.BATCH, model, limit)
    job.figure(f"Peak memory, batch {BATCH}", peak_bytes(work.device) / 1e9, "GB")
    short_text = {"input_ids": text["input_ids"][:, :24]}
    check_against_eager(job, f"A batch of {BATCH} equals eager", model, short_text)


def seconds_a_streamed_step(work: Workload, model: PreTrainedModel, inputs: Inputs) -> float:
    stopwatch = Stopwatch(work.device)
    model.generate(**inputs, **work.default_path, max_new_tokens=1 + SETTLING_STEPS + work.steps, streamer=stopwatch)
    settled = stopwatch.times[SETTLING_STEPS:]
    return (settled[-1] - settled[0]) / (len(settled) - 1)


def seconds_a_reply_token(work: Workload, model: NemotronH_Nano_VL_V2) -> float:
    """After a picture of 13 tiles, which is within 2% of the other figures' context."""
    content = [{"type": "image", "image": picture()}, {"type": "text", "text": QUESTION}]
    chat = Conversation(model, work.processor(), [{"role": "user", "content": content}])

    def reply(tokens: int) -> None:
        if chat.reply(**work.default_path, max_new_tokens=tokens).finished:
            raise RuntimeError(f"The reply ended before its {tokens} tokens, so it cannot be timed.")
        chat.messages.pop()

    return work.seconds_an_extra_token(reply, work.steps)
