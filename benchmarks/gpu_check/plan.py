"""The stages, most valuable first."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import ROOT

BUILT_CONVOLUTION = "causal-conv1d-built.tar.gz"
# How a test file shows that it has GPU tests. tests/benchmarks holds this to what `pytest -m gpu` collects.
GPU_TEST_SIGNS = re.compile(r'mark\.gpu|\bDEVICES\b|usefixtures\("cuda"|def \w+\([^)]*\bcuda\b')


class Step(NamedTuple):
    """A function that gets a process of its own. It is called with a `Job`, and then the arguments."""

    module: str
    function: str
    arguments: tuple[str, ...] = ()


class Stage(NamedTuple):
    """What is timed out, skipped or resumed as one. Its steps share a temporary folder."""

    name: str
    steps: Sequence[Step]
    seconds: float  # the time limit: a few times what an H100 should need
    gigabytes: float = 1  # of free GPU memory, estimated from the shapes
    uses_built_convolution: bool = False


def step(name: str, *arguments: str) -> Step:
    """`name` is a module in `stages`, a dot and a function."""
    module, function = name.split(".")
    return Step(f"benchmarks.gpu_check.stages.{module}", function, arguments)


def packed_steps(name: str) -> list[Step]:
    return [step(name, "NVFP4"), step(name, "FP8")]


# Every run begins with this one, since the limits come from it and a resumed run may be on another machine.
MACHINE = Stage("machine", [step("machine.measure")], seconds=300, gigabytes=0)
EARLY_STAGES = [
    Stage("graph", [step("graph.compare_with_eager", "bfloat16")], seconds=150),
    Stage("decoding", [step("decoding.one_row")], seconds=180, gigabytes=31),
    Stage(
        "new-process",
        [step("new_process.with_empty_cache"), step("new_process.with_filled_cache")],
        seconds=180,
        gigabytes=31,
    ),
    Stage("parse", [step("parse.measure")], seconds=120, gigabytes=6),
    Stage("documents", [step("documents.measure")], seconds=180, gigabytes=14),
    Stage("batch", [step("decoding.many_rows")], seconds=150, gigabytes=52),
    Stage("profile", [step("profile.measure")], seconds=120, gigabytes=31),
    Stage("graph-float32", [step("graph.compare_with_eager", "float32")], seconds=150),
    Stage("packed-kernels", packed_steps("packed_kernels.measure"), seconds=180, gigabytes=6),
    Stage("nvfp4", [step("packed.measure", "NVFP4")], seconds=240, gigabytes=14),
    Stage("fp8", [step("packed.measure", "FP8")], seconds=240, gigabytes=19),
    Stage("experts", [step("experts.measure")], seconds=400, gigabytes=68),
    Stage(
        "convolution",
        [step("convolution.with_package"), step("convolution.without_package")],
        seconds=180,
        gigabytes=31,
        uses_built_convolution=True,
    ),
]
LATE_STAGES = [
    Stage("packed-tilings", packed_steps("packed_kernels.try_tilings"), seconds=180, gigabytes=2),
    Stage("video", [step("workloads.video")], seconds=120, gigabytes=34),
    Stage("speculative", [step("workloads.prompt_lookup")], seconds=120, gigabytes=30),
    Stage("long-prompt", [step("workloads.long_prompt")], seconds=120, gigabytes=42),
    Stage("lora", [step("training.lora_step")], seconds=400, gigabytes=36, uses_built_convolution=True),
    Stage("scan", [step("scan.pinned"), step("scan.tuned")], seconds=240, gigabytes=4),
    Stage("peers", [step("peers.measure")], seconds=240, gigabytes=36, uses_built_convolution=True),
]


def test_stages() -> list[Stage]:
    """A process for each file, since a CUDA error spoils every later test in its process. Threads come last."""
    stages = []
    with_threads = []
    for path in sorted(ROOT.glob("tests/**/test_*.py")):
        source = path.read_text()
        if not GPU_TEST_SIGNS.search(source):
            continue
        file = path.relative_to(ROOT).as_posix()
        stages.append(_test_stage(file, "not thread", [file]))
        if "thread" in source:
            with_threads.append(file)
    if with_threads:
        stages.append(_test_stage("tests/threads", "thread", with_threads))
    return stages


def _test_stage(name: str, keywords: str, files: Sequence[str]) -> Stage:
    steps = [step("gpu_tests.run", keywords, *files)]
    return Stage(name, steps, seconds=400, gigabytes=6, uses_built_convolution=True)


def convolution_build(archive: str) -> Stage:
    return Stage("convolution-build", [step("convolution_build.install", archive)], seconds=900, gigabytes=0)


def choose_stages(names: Sequence[str] | None) -> list[Stage]:
    """All, or those with these names. "tests" stands for every stage below it, and so does "tests/nano"."""
    stages = [*EARLY_STAGES, *test_stages(), *LATE_STAGES]
    if names is None:
        return stages
    chosen = set()
    for name in names:
        matches = {stage.name for stage in stages if f"{stage.name}/".startswith(f"{name}/")}
        if not matches:
            raise SystemExit(f"There is no stage {name!r}. Choose from: {', '.join(stage.name for stage in stages)}.")
        chosen |= matches
    return [stage for stage in stages if stage.name in chosen]
