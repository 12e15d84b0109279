"""Save this package's code beside a checkpoint, so that it loads with `trust_remote_code=True`."""

import os
from pathlib import Path
from typing import Any

from nemotron_h_vl.hf.flat_modules import PACKAGE, flatten


def write_remote_code(cls: type, folder: str | os.PathLike[str]) -> None:
    """The module of `cls` and all that it imports. Remote code is flat already, and transformers copies it."""
    own = next((base for base in cls.__mro__ if vars(base).get("_auto_class")), cls)
    if not own.__module__.startswith(f"{PACKAGE}."):
        return
    module = own.__module__.removeprefix(f"{PACKAGE}.")
    for name, text in flatten(Path(__file__).parents[1], [module]).items():
        Path(folder, name).write_text(text, encoding="utf-8")


class SavesCode:
    """Goes ahead of a base class of transformers, whose `save_pretrained` copies the class's own file alone."""

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        if kwargs.get("is_main_process", True):
            write_remote_code(type(self), save_directory)
        return result

    def _upload_modified_files(self, working_dir: Any, *args: Any, **kwargs: Any) -> Any:
        """`push_to_hub=True` uploads before `save_pretrained` returns."""
        write_remote_code(type(self), working_dir)
        return super()._upload_modified_files(working_dir, *args, **kwargs)  # type: ignore[misc]
