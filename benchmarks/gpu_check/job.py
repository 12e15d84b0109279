"""What a step is given, and what runs in its process. Importing this does not import torch."""

import faulthandler
import importlib
import os
import sys
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check.plan import Stage, Step
from benchmarks.gpu_check.results import Record, Results

SKIPPED_EXIT_CODE = 77


class Skip(Exception):
    """Raised with the reason why a stage cannot run on this machine."""


@dataclass(frozen=True)
class Job:
    stage: Stage
    results: Results
    scratch: Path  # shared by the stage's steps, and deleted after them
    site: Path  # where a causal-conv1d that this run builds is put

    @property
    def is_rehearsal(self) -> bool:
        return self.results.is_rehearsal

    @property
    def machine(self) -> Record:
        return self.results.find("machine")[-1]

    def figure(self, name: str, value: float, unit: str, limit: float | None = None) -> None:
        self.results.append(self.stage.name, "figure", name=name, value=value, unit=unit, limit=limit)

    def earlier_figure(self, name: str) -> float:
        """From an earlier step of this stage."""
        values = {figure["name"]: figure["value"] for figure in self.results.find("figure", self.stage.name)}
        return values[name]

    def check(self, name: str, passed: bool, detail: str = "") -> None:
        self.results.append(self.stage.name, "check", name=name, passed=passed, detail=detail)

    def note(self, text: str) -> None:
        self.results.append(self.stage.name, "note", text=text)

    def require(self, package: str) -> None:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise Skip(f"needs {package} ({error})") from error


def run_step(job: Job, step: Step, seconds: float) -> None:
    """The main function of a step's process, which is killed after `seconds`."""
    _send_output_to(job.results.folder / "log.txt")
    print(f"\n===== {job.stage.name}: {step.function}", flush=True)
    # So that the log shows where a step crashed or hung.
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(seconds - 5, 1))
    _note_warnings(job)
    if job.stage.uses_built_convolution:
        sys.path.insert(0, str(job.site))
        os.environ["PYTHONPATH"] = os.pathsep.join([str(job.site), os.environ["PYTHONPATH"]])
    try:
        if job.stage.gigabytes and not job.is_rehearsal:
            _require_memory(job.stage.gigabytes)
        function = getattr(importlib.import_module(step.module), step.function)
        function(job, *step.arguments)
    except Skip as skip:
        job.results.append(job.stage.name, "stop", reason=str(skip))
        sys.exit(SKIPPED_EXIT_CODE)
    except Exception as error:
        traceback.print_exc()
        job.results.append(job.stage.name, "stop", reason=f"{type(error).__name__}: {error}")
        sys.exit(1)


def _send_output_to(log: Path) -> None:
    """By file descriptor, to catch compilers and CUDA too."""
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())


def _note_warnings(job: Job) -> None:
    """The models warn when they take a slow path, which explains a figure. Other warnings go to the log alone."""
    show_in_log = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: object) -> None:
        show_in_log(message, category, *place)
        if category is UserWarning:
            job.note(f"Warning: {message}")

    warnings.showwarning = show


def _require_memory(gigabytes: float) -> None:
    import torch

    free, total = torch.cuda.mem_get_info()
    if free < gigabytes * 1e9:
        raise Skip(f"needs about {gigabytes:g} GB of GPU memory, and {free / 1e9:.1f} of {total / 1e9:.1f} GB are free")
