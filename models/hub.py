"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import dataclasses
import os
import re
import warnings
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from anchor_jax.system import files

_MAIN_FILES = ("config.json", "tokenizer.json")


@dataclasses.dataclass(frozen=True)
class Source:
    """A folder, or the name of a hub repository, whose files are downloaded as they are needed."""

    name: str
    folder: Path | None
    revision: str | None = None
    _absent: set[str] = dataclasses.field(default_factory=set, compare=False)

    @classmethod
    def of(cls, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> "Source":
        name, path = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
        if name and path.is_dir():
            if revision is not None:
                raise ValueError(f"revision is for a name on the hub, and {name!r} is a folder")
            return cls(name, path)
        if path.is_file():
            raise NotADirectoryError(f"model {name!r} is a file; give the folder with config.json")
        if not (isinstance(name_or_folder, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)):
            raise FileNotFoundError(f"model {name!r} is neither a folder nor a hub name")
        return cls(name, None, revision)

    def find(self, file: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            self._absent.add(file)
            return None
        except Exception as error:  # The hub's client has many kinds, from several libraries.
            has_answered = isinstance(error.__cause__, errors.HfHubHTTPError)
            is_offline = isinstance(error, errors.LocalEntryNotFoundError) and not has_answered
            is_cached = any(isinstance(self._cached(x), str) for x in _MAIN_FILES)
            # A mirror's 404 does not say whether it is the file or the model that it lacks.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if self._is_known_absent(file) or (status == 404 and is_cached):
                self._absent.add(file)
                return None
            if is_offline and is_cached and file not in _MAIN_FILES[:1]:
                # Most checkpoints have these two, and without them the answers change.
                if file.endswith("_config.json"):
                    warnings.warn(
                        f"{self.name}'s {file} is neither cached nor in reach", stacklevel=2
                    )
                return None
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise OSError(
                f"model {self.name!r} is not a folder, and its {file} could not be fetched from "
                "the Hugging Face hub. Check the name, any revision and the network, and run "
                f"`hf auth login` for a gated model. The hub's client said: {reason}"
            ) from error

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            where = "" if self.folder else " on the hub or, if that is out of reach, in its cache"
            raise FileNotFoundError(f"model {self.name!r} has no {file}{where}")
        return path

    def json(self, file: str, *, required: bool = True) -> dict[str, Any]:
        path = self.require(file) if required else self.find(file)
        content = {} if path is None else files.parse_json(files.read_bytes(path), path)
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content

    def may_have(self, file: str) -> bool:
        """Whether a file that `find` did not find may exist, with the hub out of reach."""
        return self.folder is None and not self._is_known_absent(file) and file not in self._absent

    def _is_known_absent(self, file: str) -> bool:
        return not isinstance(self._cached(file), str | None)

    def _cached(self, file: str) -> Any:
        """Its path; None if that is unknown; anything else if the hub has said there is none."""
        return huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
