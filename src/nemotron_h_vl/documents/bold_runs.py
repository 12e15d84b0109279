"""Tell bold runs that touch, as in **TOTAL****31.000**, from stars that hide digits, as in **4111-****-1111**."""

import re

# The model sometimes leaves a bold space between two runs unclosed: **Total**** **50,000**.
SEAM = r"\*{4}(?: +\*\*(?!\*))?"
BOLD_RUNS = re.compile(rf"(?<!\*)\*\*(?=[^\s*])(?P<runs>[^*\n]+(?:{SEAM}[^*\n]+)*)\*\*(?!\*)")
MASK = (
    r"(?<=-)\*{4}(?=-)"  # between the groups of a number
    r"|(?<=[\d -])\*{4}(?=[ -]\*{4}[ -]|[ -]?\d{4}(?![.,]?\d))"  # ahead of a hidden group, or of the last four digits
    r"|\*{4}(?=@)"  # in an email address
)
MASK_OR_SEAM = re.compile(rf"(?P<mask>{MASK})|{SEAM}")


def separate(bold: re.Match[str]) -> str:
    """For a match of `BOLD_RUNS`. The runs get a space between them, so that 2 and 60.000 do not read as 260.000."""
    runs: list[str] = []
    for run in MASK_OR_SEAM.sub(lambda stars: stars["mask"] or "\n", bold["runs"]).split("\n"):
        if runs and runs[-1][-1].isalpha() and run[0].islower():  # a word goes on
            runs[-1] += run
        else:
            runs.append(run)
    if runs == [bold["runs"]]:
        return bold[0]
    return " ".join(f"**{run.strip()}**" for run in runs if run.strip())
