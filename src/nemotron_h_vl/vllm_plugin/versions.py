"""Which installed packages are outside the range that this project, or vLLM itself, needs."""

from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

OUR_RANGES = {"vllm": ">=0.33", "transformers": ">=5.17", "huggingface-hub": ""}


def find_mismatches() -> dict[str, str]:
    """A sentence for each such package, by its name."""
    mismatches = {}
    for package, needed in _ranges().items():
        found = _version(package)
        if found is None or not needed.contains(found, prereleases=True):
            state = "is not installed" if found is None else f"is {found}"
            mismatches[package] = f"{package} {state}, and {package}{needed} is needed"
    return mismatches


def _ranges() -> dict[str, SpecifierSet]:
    """Ours, narrowed by those of the installed vLLM, so that a new release of it needs no entry here."""
    ranges = {package: SpecifierSet(ours) for package, ours in OUR_RANGES.items()}
    for requirement in _requirements_of_vllm():
        package = canonicalize_name(requirement.name)
        if package in ranges:
            ranges[package] &= requirement.specifier
    return ranges


def _requirements_of_vllm() -> list[Requirement]:
    """Those that hold on this platform, without extras."""
    if _version("vllm") is None:
        return []
    requirements = []
    for line in metadata.requires("vllm") or ():
        requirement = Requirement(line)
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            requirements.append(requirement)
    return requirements


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
