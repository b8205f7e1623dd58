"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import dataclasses
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors


@dataclasses.dataclass(frozen=True)
class Source:
    """A folder, or the name of a hub repository, whose files are downloaded as they are needed."""

    name: str
    folder: Path | None

    @classmethod
    def of(cls, name_or_folder: str | os.PathLike[str]) -> "Source":
        name, path = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
        if name and path.is_dir():
            return cls(name, path)
        if path.is_file():
            raise NotADirectoryError(f"model {name!r} is a file; give the folder with config.json")
        if not (isinstance(name_or_folder, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)):
            raise FileNotFoundError(f"model {name!r} is neither a folder nor a hub name")
        return cls(name, None)

    def find(self, file: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The hub's client has many kinds, from several libraries.
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if (
                is_offline
                and file != "config.json"
                and isinstance(self._cached("config.json"), str)
            ):
                # Most checkpoints have these two, and without them the answers change.
                if file.endswith("_config.json") and self._cached(file) is None:
                    warnings.warn(
                        f"{self.name}'s {file} is neither cached nor in reach", stacklevel=2
                    )
                return None
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise OSError(
                f"model {self.name!r} is not a folder, and its {file} could not be fetched from "
                "the Hugging Face hub. Check the name and the network, and run `hf auth login` "
                f"for a gated model. The hub's client said: {reason}"
            ) from error

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            where = "" if self.folder else " on the hub or, if that is out of reach, in its cache"
            raise FileNotFoundError(f"model {self.name!r} has no {file}{where}")
        return path

    def json(self, file: str, *, required: bool = True) -> dict[str, Any]:
        path = self.require(file) if required else self.find(file)
        try:
            content = {} if path is None else json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content

    def _cached(self, file: str) -> Any:
        """Its path; None if that is unknown; anything else if the hub has said there is none."""
        return huggingface_hub.try_to_load_from_cache(self.name, file)
