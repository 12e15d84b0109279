"""The GPU check's own stages, rehearsed, and the arithmetic that they report with."""

import importlib
import json
import os
import re
from types import SimpleNamespace

import pytest
import torch
from support import OFTEN_ABSENT, ROOT, run_python

from nemotron_h_vl import (
    NemotronH_Nano_VL_V2,
    NemotronH_Nano_VL_V2_Config,
    NemotronHConfig,
    NemotronHForCausalLM,
    NemotronParseConfig,
    RadioMBartPrefixForCausalLM,
)

H100 = {"bandwidth": 3.0e12, "flops": 800e12}


@pytest.fixture
def gpu_check(monkeypatch):
    """Imports one of its modules."""
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.gpu_check.{name}")


def path_without(packages, tmp_path):
    """A PYTHONPATH on which every process finds these packages absent."""
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({packages!r}))\n")
    return os.pathsep.join([str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH", "")])


@pytest.mark.slow
def test_a_rehearsal_runs_every_stage_without_the_test_extras(gpu_check, tmp_path):
    path = path_without(sorted({*OFTEN_ABSENT} - {"peft", "pylatexenc", "pypdfium2"}), tmp_path)
    done = run_python("-m", "benchmarks", "gpu-check", "--out=out", "--rehearse", cwd=tmp_path, PYTHONPATH=path)
    records = [json.loads(line) for line in (tmp_path / "out" / "results.jsonl").read_text().splitlines()]
    statuses = {record["stage"]: record["status"] for record in records if record["kind"] == "end"}
    for stage in gpu_check("plan").choose_stages(None):
        assert statuses[stage.name] == ("skipped" if stage.name.startswith("tests/") else "done")
    assert "A rehearsal on a CPU" in done.stdout
    assert "not measured" not in done.stdout
    assert "aten::" in (tmp_path / "out" / "profile.txt").read_text()

    figures = {record["name"]: record["value"] for record in records if record["kind"] == "figure"}
    assert figures["Parse with MTP, right guesses: draft tokens accepted"] > 90
    assert figures["Parse with MTP, wrong guesses: draft tokens accepted"] == 0


@pytest.mark.slow
def test_the_gpu_tests_are_collected_on_a_bare_machine_and_each_file_has_a_stage(gpu_check, tmp_path):
    path = path_without(OFTEN_ABSENT, tmp_path)
    command = ("-m", "pytest", ROOT / "tests", "-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider")
    environment = {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    listing = run_python(*command, cwd=tmp_path, **environment).stdout
    collected = set(re.findall(r"^(tests/\S+?)::", listing, re.MULTILINE))
    with_stage = {stage.name for stage in gpu_check("plan").test_stages()}
    assert {"tests/chat/test_conversation.py", "tests/nano/test_gpu.py"} <= collected <= with_stage

    # A file with GPU tests may need PEFT or a dependency of the package, but nothing that only tests use.
    needs = dict(re.findall(r"(tests/\S+) needs (\w+)", listing))
    assert needs["tests/training/test_trainers.py"] == "datasets"
    assert needs.pop("tests/server/test_engine.py") == "pydantic"  # the engine itself needs the extra `serve`
    assert {needs[file] for file in with_stage & needs.keys()} <= {"peft", "pylatexenc", "pypdfium2"}


def test_the_limits_at_the_published_sizes(gpu_check):
    """Worked out by hand: 11.63 billion weights beside the table, 147 MB of state twice, and 24.6 kB a token."""
    limits = gpu_check("limits")
    with torch.device("meta"):
        nano = limits.NanoLimits(NemotronH_Nano_VL_V2(NemotronH_Nano_VL_V2_Config()).bfloat16(), H100)
        parse = RadioMBartPrefixForCausalLM(NemotronParseConfig()).bfloat16()
    assert nano.bytes_a_step(1, 3400) == pytest.approx(23.7e9, rel=0.003)
    assert nano.tokens_a_second(1, 3400) == pytest.approx(127, rel=0.003)
    assert nano.tokens_a_second(32, 3400) == pytest.approx(32 * 3e12 / (23.27e9 + 32 * 0.377e9), rel=0.003)
    # Two operations a weight and token, less the head; attention and the scan add a few hundredths.
    assert 1.01 < nano.prefill_seconds(3400) / (2 * 10.96e9 * 3400 / 800e12) < 1.05
    # 115 million weights in the layers, 74 million in the head, and 20.5 kB a token.
    assert limits.parse_tokens_a_second(parse, H100, 1, 2200) == pytest.approx(3e12 / (379e6 + 45e6), rel=0.01)


def test_nano_omnis_target_is_six_tenths_of_its_limit(gpu_check):
    """Worked out by hand: 3.23 billion active weights, 48 MB of state twice, and 6.1 kB a token."""
    sizes = gpu_check("workload").FULL.expert_sizes | {"n_routed_experts": 8}  # the others are not read
    with torch.device("meta"):
        limits = gpu_check("limits").DecodingLimits(NemotronHForCausalLM(NemotronHConfig(**sizes)).bfloat16(), H100)
    assert limits.bytes_a_step(1, 3400) == pytest.approx(6.57e9, rel=0.004)
    targets = gpu_check("targets")
    assert targets.TARGETS[targets.EXPERTS].value == pytest.approx(0.6 * limits.tokens_a_second(1, 3400), rel=0.005)


@pytest.mark.parametrize(
    ("step", "value", "passes"),
    [(1, 1.0001, True), (1, 1.01, False), (1, torch.nan, False), (2, 9, False), (3, 9, True)],
    ids=["rounding", "a small error", "NaN", "where the tokens part", "after they have parted"],
)
def test_answers_are_compared_as_far_as_their_tokens_agree(gpu_check, step, value, passes):
    comparing = gpu_check("comparing")
    reference = comparing.Answer(torch.tensor([[5, 6, 7, 8]]), torch.ones(1, 4, 10))
    answer = comparing.Answer(torch.tensor([[5, 6, 0, 8]]), torch.ones(1, 4, 10))
    answer.logits[0, step] = value
    verdicts = []
    job = SimpleNamespace(check=lambda name, passed, detail: verdicts.append(passed))
    comparing.check_answers(job, "name", answer, reference, torch.float32)
    assert verdicts == [passes]
