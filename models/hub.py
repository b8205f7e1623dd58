"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import Any, Literal

from anchor_jax.models.snapshot import Snapshot
from anchor_jax.system import cluster, files

type Part = Literal["weights", "tokenizer"]

# By name and revision: the commit that this process reads, and the parts that it has loaded of it.
_in_use: dict[tuple[str, str | None], tuple[Snapshot, set[Part]]] = {}


@dataclasses.dataclass(frozen=True)
class Source:
    """A folder, or a name on the hub. All that is read through a name is of one commit."""

    name: str
    folder: Path | None
    revision: str | None = None
    part: Part | None = None

    @classmethod
    def of(
        cls,
        name_or_folder: str | os.PathLike[str],
        revision: str | None = None,
        part: Part | None = None,
    ) -> "Source":
        """Sources of one name share a commit, so that weights and a tokenizer belong together.

        To load the same `part` a second time is to reload, and asks the hub for its latest commit.
        """
        name = os.fspath(name_or_folder)
        path = Path(name_or_folder).expanduser()
        if name and path.is_dir():
            if revision is not None:
                raise ValueError(f"revision is for a name on the hub, and {name!r} is a folder")
            return cls(name, path)
        if path.is_file():
            raise NotADirectoryError(f"model {name!r} is a file; give the folder with config.json")
        if not (isinstance(name_or_folder, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)):
            raise FileNotFoundError(f"model {name!r} is neither a folder nor a hub name")
        return cls(name, None, revision, part)

    def find(self, file: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        # Most checkpoints have a generation and a tokenizer config, and they change the answers.
        if file.endswith("_config.json") and self.may_have(file):
            raise self._snapshot.out_of_reach(file)
        return self._snapshot.find(file)

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        if self.may_have(file):
            raise self._snapshot.out_of_reach(file)
        raise FileNotFoundError(f"model {self.name!r} has no {file}")

    def json(self, file: str, *, required: bool = True) -> dict[str, Any]:
        path = self.require(file) if required else self.find(file)
        content = {} if path is None else files.parse_json(files.read_bytes(path), path)
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content

    def may_have(self, file: str) -> bool:
        """Whether a file that `find` did not find may exist, with the hub out of reach."""
        return self.folder is None and self._snapshot.is_unknown(file)

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        key = (self.name, self.revision)
        if key not in _in_use or self.part in _in_use[key][1]:
            latest = Snapshot.latest(*key)
            cluster.check_same(latest.commit.encode(), f"the commit of {self.name}")
            _in_use[key] = (latest, set())
        snapshot, loaded = _in_use[key]
        if self.part is not None:
            loaded.add(self.part)
        return snapshot
