"""One commit of a repository on the Hugging Face hub, whose files come as they are needed."""

import contextlib
import dataclasses
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from anchor_jax.system import files, paths

_MAIN_FILES = ("config.json", "tokenizer.json")  # A repository that is of any use has one.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    name: str
    folder: Path  # In the hub's cache.
    outage: str | None = None  # Why the hub could not be asked. Then only the cache is read.

    @classmethod
    def latest(cls, name: str, revision: str | None) -> "Snapshot":
        """The commit that `revision` names now or, if the hub does not say, named last."""
        found = (
            huggingface_hub.try_to_load_from_cache(name, x, revision=revision) for x in _MAIN_FILES
        )
        cached = next((Path(x).parent for x in found if isinstance(x, str)), None)
        failures: list[Exception] = []
        for file in _MAIN_FILES:
            try:
                if cached is not None:
                    _ask_once(name, file, revision)
                path = huggingface_hub.hf_hub_download(name, file, revision=revision)
                return cls(name, Path(path).parent)
            except Exception as error:  # The hub's client has many kinds, from several libraries.
                failures.append(error)
                if not _is_not_found(error):
                    break
        if cached is None or isinstance(failures[0], errors.RevisionNotFoundError):
            raise _unfetched(name, _MAIN_FILES[0], failures[0]) from failures[0]
        return cls(name, cached, _reason(failures[-1]))

    @property
    def commit(self) -> str:
        return self.folder.name

    def find(self, file: str) -> Path | None:
        """None if the commit has no such file or, in an outage, if the cache has none."""
        cached = self._cached(file)
        if cached is not None or self.outage:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.commit))
        except Exception as error:
            if not _is_not_found(error):
                raise _unfetched(self.name, file, error) from error
        if self._cached(file) is None:  # The client notes the hub's 404, but not a mirror's.
            with contextlib.suppress(OSError):
                self._absence(file).parent.mkdir(parents=True, exist_ok=True)
                files.write_atomically(self._absence(file), b"")
        return None

    def is_unknown(self, file: str) -> bool:
        """Whether the commit may have a file that an outage keeps from us."""
        if not self.outage or self._cached(file) is not None or self._absence(file).exists():
            return False
        try:  # `hf download` leaves a list of the files.
            listed = huggingface_hub.get_cached_repo_tree(self.name, revision=self.commit)
        except errors.CachedRepoTreeNotFoundError:
            return True
        return any(x.path == file for x in listed)

    def out_of_reach(self, file: str) -> OSError:
        others = sorted(x.name for x in self.folder.parent.iterdir() if x != self.folder)
        also = f" These revisions are cached too: {', '.join(others)}" if others else ""
        return OSError(
            f"{self.name}'s {file} is neither cached nor in reach ({self.outage}). Connect to the "
            f"hub once, or give the folder {self.folder} to load only what it holds.{also}"
        )

    def _cached(self, file: str) -> object:
        """Its path; None if that is unknown; anything else if the hub has said there is none."""
        return huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit)

    def _absence(self, file: str) -> Path:
        return paths.cache_dir() / "absent" / self.commit / file


def _ask_once(name: str, file: str, revision: str | None) -> None:
    """Raises if the hub is down. A download would not, and would retry each file that it lacks."""
    url = huggingface_hub.hf_hub_url(name, file, revision=revision)
    huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)


def _is_not_found(error: Exception) -> bool:
    answers = (x for x in (error, error.__cause__) if isinstance(x, errors.HfHubHTTPError))
    return any(x.response.status_code == 404 for x in answers)


def _reason(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def _unfetched(name: str, file: str, error: Exception) -> OSError:
    return OSError(
        f"model {name!r} is not a folder, and its {file} could not be fetched from the Hugging "
        "Face hub. Check the name, any revision and the network, and run `hf auth login` for a "
        f"gated model. The hub's client said: {_reason(error)}"
    )
