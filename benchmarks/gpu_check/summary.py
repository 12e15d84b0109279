"""The results as text, and as an exit status."""

from collections.abc import Sequence

from benchmarks.common.report import markdown_table
from benchmarks.gpu_check.plan import Stage
from benchmarks.gpu_check.results import FAULTS, PENDING, Record, Results, Status
from benchmarks.gpu_check.targets import TARGETS, is_rate

PASSED = 0
FAILED = 1
INCOMPLETE = 3
REHEARSAL = "**A rehearsal on a CPU with tiny models. The figures say nothing about speed.**"
LONGEST_REMARK = 400  # characters; results.jsonl has the whole text


def exit_status(results: Results, stages: Sequence[Stage]) -> int:
    statuses = _statuses(results, stages).values()
    if any(status in FAULTS for status in statuses):
        return FAILED
    if any(status in PENDING for status in statuses):
        return INCOMPLETE
    return PASSED


def progress_text(results: Results, stage: str) -> str:
    """One stage that has just ended."""
    end = results.find("end", stage)[0]
    lines = [f"{stage}: {end['status']}, {end['seconds']:.0f} s. {_one_line(end['reason'])}".rstrip()]
    for figure in results.find("figure", stage):
        lines.append(f"    {figure['name']}: {_amount(figure['value'], figure['unit'])}")
    return "\n".join(lines)


def full_text(results: Results, stages: Sequence[Stage]) -> str:
    """The figures come last but for the verdict, where a terminal leaves them in sight."""
    parts = [_notes_text(results), _stages_text(results, stages), figures_text(results), _verdict(results, stages)]
    return "\n\n".join(part for part in parts if part)


def figures_text(results: Results) -> str:
    measured = {figure["name"]: figure for figure in results.find("figure")}
    machines = {end["stage"]: end["machine"] for end in results.find("end")}
    others = [name for name in measured if name not in TARGETS]
    rows = []
    for name in [*TARGETS, *others]:
        figure = measured.get(name)
        if figure is None:
            rows.append([name, "not measured", _amount(*TARGETS[name]), "", ""])
            continue
        is_h100 = "H100" in (machines.get(figure["stage"]) or "")
        value = _amount(figure["value"], figure["unit"])
        rows.append([name, value, _target_cell(figure, is_h100), *_limit_cells(figure)])
    value_heading = "Rehearsal" if results.is_rehearsal else "Measured"
    table = markdown_table(["", value_heading, "Target on an H100", "Hardware limit", "Share of it"], rows)
    return f"{_caption(results)}\n\n{table}"


def _target_cell(figure: Record, is_h100: bool) -> str:
    target = TARGETS.get(figure["name"])
    if target is None:
        return ""
    if not is_h100:
        return _amount(*target)
    verdict = "met" if target.is_met_by(figure["value"]) else "missed"
    return f"{_amount(*target)}: {verdict}"


def _limit_cells(figure: Record) -> list[str]:
    value = figure["value"]
    limit = figure["limit"]
    if limit is None:
        return ["", ""]
    share = value / limit if is_rate(figure["unit"]) else limit / value
    return [_amount(limit, figure["unit"]), f"{share:.0%}"]


def _caption(results: Results) -> str:
    """A resumed run may have seen several machines, and then each is named with its stages."""
    stages_by_machine: dict[str, list[str]] = {}
    for end in results.find("end"):
        if end["machine"]:
            stages_by_machine.setdefault(end["machine"], []).append(end["stage"])
    lines = [REHEARSAL] if results.is_rehearsal else []
    for machine, stages in stages_by_machine.items():
        lines.append(f"{machine}." if len(stages_by_machine) == 1 else f"{machine}: {', '.join(stages)}.")
    return "\n".join(lines)


def _notes_text(results: Results) -> str:
    stages_by_note: dict[str, list[str]] = {}
    for note in results.find("note"):
        stages = stages_by_note.setdefault(_one_line(note["text"]), [])
        if note["stage"] not in stages:
            stages.append(note["stage"])
    return "\n".join(f"- {', '.join(stages)}: {text}" for text, stages in stages_by_note.items())


def _statuses(results: Results, stages: Sequence[Stage]) -> dict[str, Status]:
    """Of the stages asked for, and of any others in the file."""
    names = [start["stage"] for start in results.find("start")]
    names += [stage.name for stage in stages]
    return {name: results.status_of(name) for name in dict.fromkeys(names)}


def _stages_text(results: Results, stages: Sequence[Stage]) -> str:
    reasons = {end["stage"]: end["reason"] for end in results.find("end")}
    rows = []
    for name, status in _statuses(results, stages).items():
        if status not in (Status.DONE, Status.NOT_RUN):
            rows.append([name, status, _one_line(reasons.get(name, ""))])
    return markdown_table(["Stage", "Status", "Reason"], rows) if rows else ""


def _verdict(results: Results, stages: Sequence[Stage]) -> str:
    checks = results.find("check")
    failed = [check for check in checks if not check["passed"]]
    lines = [f"FAILED in {check['stage']}: {check['name']}. {_one_line(check['detail'])}" for check in failed]
    lines.append(f"Checks: {len(checks) - len(failed)} passed, {len(failed)} failed.")

    names_by_status: dict[Status, list[str]] = {}
    for name, status in _statuses(results, stages).items():
        names_by_status.setdefault(status, []).append(name)
    counts = [f"{len(names)} {status}" for status, names in names_by_status.items()]
    lines.append(f"Stages: {', '.join(counts)}.")
    if exit_status(results, stages) == FAILED:
        lines.append(f"The check failed. See {results.folder / 'log.txt'}.")
    if results.find("machine") and any(status in PENDING for status in names_by_status):
        lines.append(f"To run the rest, pass --resume {results.file}")
    return "\n".join(lines)


def _amount(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number}%" if unit == "%" else f"{number} {unit}"


def _one_line(text: str) -> str:
    return " ".join(text.replace("|", "/").split())[:LONGEST_REMARK]
