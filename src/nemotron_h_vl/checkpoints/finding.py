"""Turn the name of a checkpoint or an adapter into a folder. Only what is read is downloaded, and never code."""

import glob
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from nemotron_h_vl.demo import CHECKPOINT
from nemotron_h_vl.quantization.headers import read_weight_map
from nemotron_h_vl.quantization.modelopt import SETTINGS_FILE

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
MODEL_SETTINGS = ("config.json", "generation_config.json", SETTINGS_FILE, WEIGHTS_INDEX)
PROCESSOR_SETTINGS = (
    "added_tokens.json",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
# No more than `from_pretrained` fetches, so that what it has left in the cache is enough offline.
SETTINGS = (*MODEL_SETTINGS, *PROCESSOR_SETTINGS, *TEMPLATES)


class DownloadError(OSError):
    """A repo's files are neither in the cache nor to be had from the Hub."""


class Source:
    """A folder, a repo id, or "demo" for the toy model. Of a repo, the `settings` files are fetched at once."""

    folder: Path

    def __init__(self, name: str, revision: str | None = None, settings: Sequence[str] = SETTINGS) -> None:
        self.name = name
        self.settings = settings
        folder = CHECKPOINT if name == "demo" else Path(name).expanduser()
        self.is_download = not folder.is_dir()
        if not self.is_download:
            if revision is not None:
                raise ValueError(f"{name} is a folder, and only a repo has revisions. Leave out revision={revision!r}.")
            self.folder = folder
            return
        is_path = folder.exists() or folder.is_absolute() or name.startswith(".")
        if is_path or name.count("/") != 1:
            raise FileNotFoundError(f"{name} is not a folder, a repo id such as owner/name, or 'demo'.")
        self.folder = self._download(revision, settings)

    @property
    def full_name(self) -> str:
        """The same however a folder's path was written."""
        return self.name if self.is_download or self.name == "demo" else str(self.folder.resolve())

    def stamp(self) -> object:
        """JSON values that change when the files do: a download's commit, or the sizes and times in a folder."""
        if self.is_download:
            return self.folder.name
        suffixes = (".bin", ".jinja", ".json", ".safetensors")
        files = sorted(file for file in self.folder.iterdir() if file.suffix in suffixes)
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def fetch(self, *patterns: str, top_level_only: bool = False) -> None:
        """From the commit that the settings came from, even if its branch has moved on since."""
        if self.is_download:
            # With the settings, which are here already, the hub's library does not warn that nothing matches.
            self._download(self.folder.name, [*self.settings, *patterns], ["*/*"] if top_level_only else None)

    def find(self, name: str) -> Path | None:
        path = self.folder / name
        return path if path.exists() else None

    def fetch_weights(self, prefixes: tuple[str, ...] = ("",)) -> list[Path]:
        """The one file, or else those shards that hold a tensor whose name starts with one of `prefixes`."""
        shards = []
        if self.find(WEIGHTS_INDEX) and not self.find(WEIGHTS_FILE):
            weight_map = read_weight_map(self.folder / WEIGHTS_INDEX)
            shards = sorted({shard for name, shard in weight_map.items() if name.startswith(prefixes)})
        names = shards or [WEIGHTS_FILE]
        if not all(self.find(name) for name in names):
            self.fetch(*map(glob.escape, names))
        return [self.folder / name for name in names]

    def _download(self, revision: str | None, patterns: Sequence[str], ignored: list[str] | None = None) -> Path:
        try:
            folder = snapshot_download(
                self.name, revision=revision, allow_patterns=list(patterns), ignore_patterns=ignored
            )
        except Exception as error:  # the HTTP library, and so the error's class, depends on the hub's release
            cause = " ".join(str(error).split())[:300]
            raise DownloadError(
                f"{self.name} cannot be downloaded ({type(error).__name__}: {cause}).\n"
                "Check the name, the connection and the free disk space; a private or gated repo needs "
                "`hf auth login`. Or name a folder that holds the files."
            ) from error
        return Path(folder)
