"""The test suite's tests that are marked `gpu`."""

import os
from typing import TYPE_CHECKING

from benchmarks import ROOT
from benchmarks.gpu_check.job import Job, Skip

if TYPE_CHECKING:
    import pytest


class Recorder:
    """A pytest plugin that records each test as it ends."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.recorded = 0
        self.skip_reasons: set[str] = set()

    def pytest_collectreport(self, report: "pytest.CollectReport") -> None:
        if not report.passed:
            self.record(report)

    def pytest_runtest_logreport(self, report: "pytest.TestReport") -> None:
        if report.when == "call" or not report.passed:
            self.record(report)

    def record(self, report: "pytest.CollectReport | pytest.TestReport") -> None:
        if report.skipped:
            reason = report.longrepr[-1] if isinstance(report.longrepr, tuple) else "an expected failure"
            self.skip_reasons.add(reason.removeprefix("Skipped: "))
            return
        error_lines = [line[1:] for line in report.longreprtext.splitlines() if line.startswith("E ")]
        self.job.check(report.nodeid, report.passed, "\n".join(error_lines))
        self.recorded += 1


def run(job: Job, keywords: str, *files: str) -> None:
    job.require("pytest")
    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.chdir(ROOT)
    recorder = Recorder(job)
    status = pytest.main(["-v", "-p", "no:cacheprovider", "-m", "gpu", "-k", keywords, *files], plugins=[recorder])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise RuntimeError(f"pytest ended with status {int(status)}; see log.txt.")
    reasons = "; ".join(sorted(recorder.skip_reasons))
    if not recorder.recorded:
        raise Skip(reasons or "has no such GPU tests")
    if reasons:
        job.note(f"Some tests were skipped: {reasons}")
