"""The graph that a model keeps between calls of `generate`. A CPU has none, so a rehearsal passes over these."""

from transformers import PreTrainedModel

from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.workload import workload_of
from nemotron_h_vl.decoding.graph_slot import slot_of


def check_graph_is_kept(job: Job, name: str, model: PreTrainedModel, earlier_captures: int) -> None:
    """Equal results prove nothing if the model has fallen back on eager decoding."""
    if job.is_rehearsal:
        return
    slot = slot_of(model)
    is_kept = slot.step is not None and slot.captures == earlier_captures
    detail = f"captures: {earlier_captures}, then {slot.captures}; has a graph: {slot.step is not None}"
    job.check(f"{name} keeps its graph across like calls", is_kept, detail)


def report_replay(job: Job, name: str, model: PreTrainedModel, limit: float) -> None:
    """The speed of the graph that the last call of `generate` left, with no Python around it."""
    if job.is_rehearsal:
        return
    work = workload_of(job)
    step = slot_of(model).step
    job.check(f"{name} runs on a graph", step is not None)
    if step is None:
        return

    def replay() -> None:
        for _ in range(work.steps):
            step.replay()

    tokens = len(step.embeds) * work.steps
    job.figure(f"{name}, bare replay of the graph", tokens / work.seconds(replay), "tokens/s", limit)
