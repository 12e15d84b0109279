"""Run the stages, each step in a process of its own. This process never touches the GPU."""

import contextlib
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.context import BaseContext
from pathlib import Path

import psutil

from benchmarks import ROOT
from benchmarks.gpu_check import plan, summary
from benchmarks.gpu_check.job import SKIPPED_EXIT_CODE, Job, run_step
from benchmarks.gpu_check.plan import Stage, Step
from benchmarks.gpu_check.results import PENDING, Results, Status


class Runner:
    def __init__(self, results: Results, minutes: float) -> None:
        self.results = results
        self.deadline = time.monotonic() + 60 * minutes

    def run(self, stages: Sequence[Stage], convolution_archive: Path | None) -> None:
        queue = self._still_to_run(stages)
        self._set_environment()
        self.processes = self._process_context([plan.MACHINE, *queue])
        with tempfile.TemporaryDirectory() as site:
            self.site = Path(site)
            self._run_stage(plan.MACHINE)
            if self.results.find("machine"):  # or there is no GPU
                self._run_queue(queue, stages, convolution_archive)
        self._save_summary(stages)

    def _still_to_run(self, stages: Sequence[Stage]) -> list[Stage]:
        """New stages go before second attempts, so that one which hangs cannot use up run after run."""
        new = []
        again = []
        for stage in stages:
            status = self.results.status_of(stage.name)
            if status in PENDING:
                new.append(stage)
            elif status != Status.DONE:
                again.append(stage)
        return [*new, *again]

    def _set_environment(self) -> None:
        search_path = [str(ROOT / "src"), str(ROOT)]
        if os.environ.get("PYTHONPATH"):
            search_path.append(os.environ["PYTHONPATH"])
        os.environ["PYTHONPATH"] = os.pathsep.join(search_path)
        os.environ["PYTHONUNBUFFERED"] = "1"
        os.environ["HF_HUB_OFFLINE"] = "1"
        if self.results.is_rehearsal:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def _process_context(self, stages: Sequence[Stage]) -> BaseContext:
        """CUDA does not survive a fork. A rehearsal forks, because imports would otherwise be most of its time."""
        if not self.results.is_rehearsal:
            return multiprocessing.get_context("spawn")
        modules = ["peft", "pytest"]  # one that is absent is passed over
        for stage in stages:
            modules += [step.module for step in stage.steps]
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(modules)
        return context

    def _run_queue(self, queue: Sequence[Stage], stages: Sequence[Stage], convolution_archive: Path | None) -> None:
        build = None
        if convolution_archive is not None and any(stage.uses_built_convolution for stage in queue):
            build_stage = plan.convolution_build(str(convolution_archive.resolve()))
            build = threading.Thread(target=self._run_stage, args=(build_stage,))
            build.start()
        for stage in queue:
            if build is not None and stage.uses_built_convolution:
                build.join()
            if time.monotonic() < self.deadline:
                self._run_stage(stage)
                self._save_summary(stages)

    def _save_summary(self, stages: Sequence[Stage]) -> None:
        (self.results.folder / "summary.md").write_text(summary.full_text(self.results, stages) + "\n")

    def _run_stage(self, stage: Stage) -> None:
        start = time.monotonic()
        self.results.append(stage.name, "start", rehearsal=self.results.is_rehearsal)
        with tempfile.TemporaryDirectory() as scratch:
            job = Job(stage, self.results, Path(scratch), self.site)
            for step in stage.steps:
                status, reason = self._run_step(job, step, stage_deadline=start + stage.seconds)
                if status != Status.DONE:
                    break
        failed_checks = [check for check in self.results.find("check", stage.name) if not check["passed"]]
        if failed_checks and status not in (Status.CRASHED, Status.TIMED_OUT):
            status = Status.FAILED

        seconds = round(time.monotonic() - start, 1)
        machines = self.results.find("machine")
        machine = machines[-1]["description"] if machines else None
        self.results.append(stage.name, "end", status=status, reason=reason, seconds=seconds, machine=machine)
        print(summary.progress_text(self.results, stage.name), flush=True)

    def _run_step(self, job: Job, step: Step, stage_deadline: float) -> tuple[Status, str]:
        """How the step ended, and why."""
        seconds = min(stage_deadline, self.deadline) - time.monotonic()
        process = self.processes.Process(target=run_step, args=(job, step, seconds))
        process.start()
        try:
            process.join(max(min(stage_deadline, self.deadline) - time.monotonic(), 0))
            exit_code = process.exitcode
        finally:
            if process.is_alive():
                _kill_with_children(process.pid)
                process.join()

        if exit_code == 0:
            return Status.DONE, ""
        if exit_code is None and self.deadline < stage_deadline:
            return Status.UNFINISHED, "--minutes ran out"
        if exit_code is None:
            return Status.TIMED_OUT, f"after {job.stage.seconds:g} s; log.txt shows where"
        stops = self.results.find("stop", job.stage.name)
        reason = stops[-1]["reason"] if stops else f"exit code {exit_code}; see log.txt"
        status = Status.SKIPPED if exit_code == SKIPPED_EXIT_CODE else Status.CRASHED
        return status, reason


def _kill_with_children(pid: int) -> None:
    """Compilers that a step has started would otherwise go on, and slow the next."""
    try:
        parent = psutil.Process(pid)
        family = [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
