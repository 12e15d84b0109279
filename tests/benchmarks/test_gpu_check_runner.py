"""How the GPU check runs, records and resumes its stages. The stages are those of `mock_plan.py`."""

import json
from pathlib import Path

import psutil
import pytest
from support import ROOT, run_python

MOCK_PLAN = Path(__file__).with_name("mock_plan.py")


@pytest.fixture
def check(tmp_path):
    def run(options, **environment):
        return run_python(MOCK_PLAN, *options.split(), cwd=tmp_path, check=False, PYTHONPATH=str(ROOT), **environment)

    return run


def endings(folder):
    """(stage, status) in the order of the file."""
    records = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return [(record["stage"], record["status"]) for record in records if record["kind"] == "end"]


def test_the_table_sets_each_figure_beside_its_target_and_limit(check, tmp_path):
    done = check("--out out --only passes")
    assert done.returncode == 0
    assert (
        "| Decoding, `generate` with no option | 114 tokens/s | 110 tokens/s: met | 120 tokens/s | 95% |" in done.stdout
    )
    assert "| First token, 13 tiles, warm | 200 ms | 180 ms: missed | 150 ms | 75% |" in done.stdout
    assert "| Decoding, batch 32 | not measured | 2,000 tokens/s |" in done.stdout
    assert "- passes: Warning: a slow path" in done.stdout
    assert (tmp_path / "out" / "summary.md").read_text() in done.stdout


def test_another_gpu_is_not_judged_by_the_targets(check):
    assert "| 200 ms | 180 ms | 150 ms |" in check("--out out --only passes", MOCK_GPU="Mock 4090").stdout


@pytest.mark.slow
def test_a_crash_or_a_hang_ends_only_its_stage(check, tmp_path):
    done = check("--out out --only raises is_killed hangs passes")
    assert done.returncode == 1
    assert endings(tmp_path / "out")[1:] == [
        ("raises", "crashed"),
        ("is_killed", "crashed"),
        ("hangs", "timed out"),
        ("passes", "done"),
    ]
    assert "| raises | crashed | ValueError: a bad shape |" in done.stdout
    assert "| Before the crash | 7 s |" in done.stdout
    assert " in hangs" in (tmp_path / "out" / "log.txt").read_text()
    compiler = int((tmp_path / "compiler.pid").read_text())
    assert not psutil.pid_exists(compiler) or psutil.Process(compiler).status() == psutil.STATUS_ZOMBIE


def test_what_cannot_run_here_is_skipped_with_the_reason(check):
    done = check("--out out --only lacks_a_package too_large")
    assert done.returncode == 0
    assert "| lacks_a_package | skipped | needs no_such_package" in done.stdout
    assert "| too_large | skipped | needs about 31 GB of GPU memory, and 15.0 of 16.0 GB are free |" in done.stdout


def test_without_a_gpu_nothing_else_runs(check, tmp_path):
    assert check("--out out --only passes", MOCK_GPU="").returncode == 1
    assert endings(tmp_path / "out") == [("machine", "crashed")]


def test_a_failed_check_is_named_and_is_tried_again_after_new_stages(check, tmp_path):
    first = check("--out out --only fails_once")
    assert first.returncode == 1
    assert "FAILED in fails_once: the answer. off by 2" in first.stdout
    second = check("--out out --resume out/results.jsonl --only fails_once passes")
    assert second.returncode == 0
    assert endings(tmp_path / "out")[3:] == [("passes", "done"), ("fails_once", "done")]
    assert "Checks: 2 passed, 0 failed." in second.stdout


@pytest.mark.slow
def test_a_run_that_is_out_of_time_resumes_on_another_machine(check, tmp_path):
    check("--out one --only passes")
    options = "--only waits_for_a_file passes"
    assert check(f"--out two --resume one/results.jsonl --minutes 0.08 {options}").returncode == 3
    with (tmp_path / "two" / "results.jsonl").open("a") as file:
        file.write('{"stage": "cut o')
    (tmp_path / "go").touch()
    done = check(f"--out three --resume two/results.jsonl {options}", MOCK_GPU="Mock H200")
    assert done.returncode == 0
    stages = [ending for ending in endings(tmp_path / "three") if ending[0] != "machine"]
    assert stages == [("passes", "done"), ("waits_for_a_file", "unfinished"), ("waits_for_a_file", "done")]
    assert "Mock H100: passes." in done.stdout
    assert "Mock H200: machine, waits_for_a_file." in done.stdout


def test_only_a_check_that_passed_reaches_the_docs(check, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- gpu -->\nUnmeasured.\n<!-- end of gpu -->\n")
    check("--out one --write --only raises passes")
    assert "Unmeasured" in page.read_text()
    check("--out two --write --only passes")
    assert "114 tokens/s" in page.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out old", "has results already"),
        ("--out new --resume old/results.jsonl --rehearse", "cannot be mixed"),
        ("--out new --resume notes.txt", "not the results.jsonl of a GPU check"),
        ("--out new --resume absent", "not a file"),
        ("--out new --only pass", "no stage 'pass'"),
        ("--out new --minutes 0", "must be above 0"),
        ("--out new --rehearse --write", "not allowed with"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(check, tmp_path, options, message):
    old = tmp_path / "old" / "results.jsonl"
    old.parent.mkdir()
    record = '{"stage": "machine", "kind": "start", "rehearsal": false}\n'
    old.write_text(record)
    (tmp_path / "notes.txt").write_text("Some notes.\n")
    done = check(options)
    assert done.returncode
    assert message in done.stderr
    assert old.read_text() == record
    assert not (tmp_path / "new").exists()
