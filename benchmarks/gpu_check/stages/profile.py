"""Where the device's time goes, by kernel. The lists are written to profile.txt."""

from collections.abc import Callable

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.common.measure import clock
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.workload import SHORT_ANSWER, workload_of

Kernels = dict[str, tuple[float, float]]  # name -> launches, milliseconds
LONGEST_NAME = 160


def measure(job: Job) -> None:
    """A step is the difference of a short and a long answer, and so includes what `generate` launches around it."""
    work = workload_of(job)
    model = work.nano()
    inputs = work.picture_inputs()

    def kernels_for(tokens: int) -> Kernels:
        return kernels_of(job, lambda: model.generate(**inputs, **work.default_path, max_new_tokens=tokens))

    first_token = kernels_for(1)
    short = kernels_for(SHORT_ANSWER)
    long = kernels_for(SHORT_ANSWER + work.slow_steps)
    step: Kernels = {}
    for name, (launches, milliseconds) in long.items():
        short_launches, short_milliseconds = short.get(name, (0, 0))
        extra_launches = launches - short_launches
        if extra_launches > 0:
            step[name] = (extra_launches / work.slow_steps, (milliseconds - short_milliseconds) / work.slow_steps)

    lists = [report(job, "A decoding step", step), report(job, "The first token", first_token)]
    (job.results.folder / "profile.txt").write_text("\n\n".join(lists) + "\n")


def kernels_of(job: Job, function: Callable[[], object]) -> Kernels:
    """After a call to warm up. In a rehearsal, torch's operations stand in for kernels."""
    device = workload_of(job).device
    is_gpu = device.type == "cuda"
    function()
    clock(device)
    with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as profiler:
        function()
        clock(device)
    wanted = DeviceType.CUDA if is_gpu else DeviceType.CPU
    kernels = {}
    for event in profiler.key_averages():
        if event.device_type == wanted:
            microseconds = event.self_device_time_total if is_gpu else event.self_cpu_time_total
            kernels[event.key] = (event.count, microseconds / 1e3)
    if not kernels:
        raise RuntimeError("torch's profiler recorded no kernels. It needs CUPTI, and permission to use it.")
    return kernels


def report(job: Job, title: str, kernels: Kernels) -> str:
    """Records the totals, and returns the list with the costliest kernel first."""
    job.figure(f"{title}: launches", sum(launches for launches, _ in kernels.values()), "kernels")
    job.figure(f"{title}: time in kernels", sum(milliseconds for _, milliseconds in kernels.values()), "ms")
    lines = [title, f"{'ms':>9} {'launches':>9}  kernel"]
    for name in sorted(kernels, key=lambda name: kernels[name][1], reverse=True):
        launches, milliseconds = kernels[name]
        lines.append(f"{milliseconds:9.3f} {launches:9.1f}  {name[:LONGEST_NAME]}")
    return "\n".join(lines)
