"""Save this package's code beside a checkpoint, so that it loads with `trust_remote_code=True`.

transformers copies the file of a class as it is, with the siblings that it imports. That suits only flat modules.
"""

import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, ProcessorMixin
from transformers.dynamic_module_utils import get_relative_imports

from nemotron_h_vl.hf.flat_modules import PACKAGE, flatten
from nemotron_h_vl.hf.user_modules import add_files, flatten_user_module

Folder = str | os.PathLike[str]


class HasCode:
    """What the two mixins below share. Each goes ahead of a base class of transformers."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        subclass: Any = cls
        if hasattr(subclass, "register_for_auto_class") and subclass._auto_class is None:
            subclass.register_for_auto_class()  # makes saving name the class in `auto_map`

    def _files_to_save(self) -> dict[str, bytes]:
        """The name and content of each file that transformers does not write, or would write wrongly."""
        classes = [type(self)]
        if isinstance(self, ProcessorMixin):
            # A user's subclass needs saving. Our own image processor comes with this class, and in the same version.
            names = self.get_attributes()  # type: ignore[no-untyped-call]
            parts = [type(getattr(self, name)) for name in names]
            classes += [part for part in parts if part.__bases__[0].__name__ != SavesCode.__name__]
        return _code_of(classes)

    def _upload_modified_files(
        self, working_dir: Folder, repo_id: str, files_timestamps: dict[str, float], *args: Any, **kwargs: Any
    ) -> Any:
        """`push_to_hub=True` uploads before `save_pretrained` returns, and leaves out files that look old."""
        files = self._files_to_save()
        _write(files, working_dir)
        others = {name: time for name, time in files_timestamps.items() if name not in files}
        return super()._upload_modified_files(working_dir, repo_id, others, *args, **kwargs)  # type: ignore[misc]


class SavesCode(HasCode):
    """For configs and processors: the flat modules replace the copy that transformers has made."""

    def save_pretrained(self, save_directory: Folder, *args: Any, **kwargs: Any) -> Any:
        files = self._files_to_save()
        result = super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        _write(files, save_directory)
        return result


class SavesModelCode(HasCode):
    """For models, where transformers must copy nothing.

    It would take the class that FSDP makes up for the model's, and save torch's source under that name. And the code
    has to be complete before the barrier at which the other processes wait.
    """

    def save_pretrained(self, save_directory: Folder, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        model: Any = self
        if model.should_save_on_this_rank(is_main_process):
            _name_in_auto_map(model)
            _write(self._files_to_save(), save_directory)
        model.is_remote_code = lambda: False  # all that saving asks this for is whether to copy code
        try:
            super().save_pretrained(save_directory, is_main_process, *args, **kwargs)  # type: ignore[misc]
        finally:
            del model.is_remote_code


def write_remote_code(cls: type, folder: Folder) -> None:
    """The module of `cls`, and all that it imports."""
    _write(_code_of([cls]), folder)


def _name_in_auto_map(model: PreTrainedModel) -> None:
    """Every Auto class that gave the same class as this model's own Auto class now gives this model's."""
    cls = _importable_classes(type(model))[0]
    if type(model).__name__.removeprefix("FSDP") != cls.__name__:
        warnings.warn(
            f"The code of {type(model).__name__} cannot be saved, so the folder will load as {cls.__name__}. To save "
            "it, define the class at the top level of a module that your script imports.",
            stacklevel=4,
        )
    reference = f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"
    auto_map = dict(getattr(model.config, "auto_map", None) or {})
    previous = auto_map.setdefault(model._auto_class, reference)
    for auto_class, named in auto_map.items():
        if named == previous:
            auto_map[auto_class] = reference
    model.config.auto_map = auto_map


def _importable_classes(cls: type) -> list[type]:
    """Of `cls` and its bases, those that save their code and that a loader could find by module and name."""
    found: list[type] = []
    for base in cls.__mro__:
        saves_code = any(each.__name__ == HasCode.__name__ for each in base.__mro__)  # of any copy of this module
        module = sys.modules.get(base.__module__)
        if saves_code and base.__module__ != "__main__" and hasattr(module, base.__name__):
            found.append(base)
    return found


def _code_of(classes: Iterable[type]) -> dict[str, bytes]:
    """A subclass brings our classes that it derives from, since `auto_map` may name those too."""
    modules = []
    for cls in classes:
        importable = [base.__module__ for base in _importable_classes(cls)]
        modules += importable[:1]
        modules += filter(_is_ours, importable[1:])

    files: dict[str, bytes] = {}
    for module in dict.fromkeys(modules):
        add_files(files, _files_of(module))
    return files


def _is_ours(module: str) -> bool:
    """In the package or, where this is remote code, a sibling of this file."""
    return module.startswith(f"{PACKAGE}.") or module.rpartition(".")[0] == __package__


def _files_of(module: str) -> dict[str, bytes]:
    if module.startswith(f"{PACKAGE}."):
        package = Path(sys.modules[PACKAGE].__path__[0])
        return flatten(package, [module.removeprefix(f"{PACKAGE}.")])

    files: dict[str, bytes] = {}
    seen = set()
    pending = [Path(str(sys.modules[module].__file__))]
    while pending:
        path = pending.pop()
        if path in seen:
            continue
        seen.add(path)
        siblings = get_relative_imports(path)
        if "checkout" in siblings and Path(__file__).with_name(path.name).exists():
            # An entry point of a checkout. The module that it stands for is in the flat copy, as this file is.
            pending.append(Path(__file__).with_name(path.name))
        else:
            add_files(files, flatten_user_module(path))
            pending += [path.with_name(f"{name}.py") for name in siblings]
    return files


def _write(files: dict[str, bytes], folder: Folder) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        Path(folder, name).write_bytes(content)
