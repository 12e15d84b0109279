"""Make the saved copy of a user's module import from the flat modules beside it, in place of this package."""

import ast
import importlib
import warnings
from pathlib import Path

from nemotron_h_vl.hf.flat_modules import PACKAGE, flat_name, flatten

# The packages whose modules are never saved with a checkpoint.
STAY_BEHIND = ("chat", "checkpoints", "cli", "client", "demo", "documents", "server", "training", "vllm_plugin")


def flatten_user_module(path: Path) -> dict[str, bytes]:
    """This file, and the flat modules that it then imports. With a warning, the file as it is if that cannot work."""
    text = path.read_text(encoding="utf-8")
    if PACKAGE not in text:
        return {path.name: text.encode()}
    lines = text.encode().splitlines(keepends=True)  # as bytes, which is what a node's columns count
    needed: set[str] = set()
    for statement in reversed(_imports_of_package(text)):
        imported = _saved_names(statement)
        if imported is None:
            warnings.warn(
                f"The saved {path.name} loads only where nemotron-h-vl is installed, because of "
                f"`{ast.unparse(statement)}`. To load without it, let that module import only models, configs and "
                f"processors, as `from {PACKAGE} import NAME`.",
                stacklevel=2,
            )
            return {path.name: text.encode()}
        needed.update(module for module, _ in imported)
        _replace(lines, statement, [f"from .{flat_name(module)} import {name}" for module, name in imported])

    files = {path.name: b"".join(lines)}
    if needed:
        package = Path(importlib.import_module(PACKAGE).__path__[0])
        add_files(files, flatten(package, sorted(needed)))
    return files


def add_files(files: dict[str, bytes], more: dict[str, bytes]) -> None:
    for name, content in more.items():
        if files.setdefault(name, content) != content:
            raise ValueError(f"A module of yours and one of nemotron-h-vl would both be saved as {name}. Rename yours.")


def _imports_of_package(text: str) -> list[ast.Import | ast.ImportFrom]:
    found: list[ast.Import | ast.ImportFrom] = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules = [node.module]
        else:
            continue
        if any(module.partition(".")[0] == PACKAGE for module in modules):
            found.append(node)
    return sorted(found, key=lambda statement: (statement.lineno, statement.col_offset))


def _saved_names(statement: ast.Import | ast.ImportFrom) -> list[tuple[str, str]] | None:
    """For each name that the statement imports, the module that defines it and `name as alias`. None if one stays."""
    if isinstance(statement, ast.Import):
        return None
    source = importlib.import_module(str(statement.module))
    names = []
    for alias in statement.names:
        if hasattr(source, "__path__"):  # a package hands on what its modules define
            defined_in = getattr(getattr(source, alias.name, None), "__module__", "")
        else:
            defined_in = source.__name__
        parts = defined_in.split(".")
        if len(parts) < 3 or parts[0] != PACKAGE or parts[1] in STAY_BEHIND:
            return None
        names.append((".".join(parts[1:]), ast.unparse(alias)))
    return names


def _replace(lines: list[bytes], statement: ast.stmt, statements: list[str]) -> None:
    """One statement a line, since transformers finds relative imports only at the start of one."""
    first = statement.lineno - 1
    last = (statement.end_lineno or statement.lineno) - 1
    before = lines[first][: statement.col_offset]
    after = lines[last][statement.end_col_offset :]
    separator = b"; " if before.strip() else b"\n" + before
    lines[first : last + 1] = [before + separator.join(each.encode() for each in statements) + after]
