"""A run's folder: whose it is, and the files that make it a model."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from anchor_jax.models import Llama, tokenizer
from anchor_jax.models.hub import Source
from anchor_jax.models.runtime.llama import read_config, weights_of
from anchor_jax.models.spellings import Entries
from anchor_jax.models.weights import tuned
from anchor_jax.system import files, staging
from anchor_jax.tuning.settings import IMPLIED_IN_VERSION_1

type Identity = Mapping[str, object]  # All that decides a run's weights, as JSON.

_RUN = "run.json"
_LOCK = ".lock"
_SAMPLE = 2**16  # Bytes.
_COPIED = (*tokenizer.FILES, "generation_config.json")


@contextlib.contextmanager
def claimed(folder: Path, run: Identity) -> Iterator[None]:
    """Holds a folder that is new, empty, or this same `run`'s. Any other is left untouched."""
    _check_owner(folder, run)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise ValueError(f"another process is tuning into {folder}") from error
    with lock:
        _check_owner(folder, run)
        yield


def version_of(folder: Path) -> int:
    """That in which its run began, or else in which a new one would."""
    if not (folder / _RUN).is_file():
        return tuned.VERSION
    return tuned.checked_version(folder / _RUN, Source.of(folder).json(_RUN).get("format"))


def fingerprint(source: Source) -> str:
    """A hub name, or a digest of samples from all along a folder's weights."""
    if source.folder is None:
        return source.name + (f"@{source.revision}" if source.revision else "")
    digest = hashlib.sha256()
    for path in sorted(source.folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // 256, _SAMPLE)):
                file.seek(start)
                digest.update(file.read(_SAMPLE))
    return f"weights ({digest.hexdigest()[:12]})"


def weights_hash(source: Source) -> str | None:
    """Of every byte of a folder's weights."""
    if source.folder is None:
        return None
    digest = hashlib.sha256()
    for path in sorted(source.folder.glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def check_model(folder: Path, source: Source, overrides: Entries | None) -> None:
    """Raises unless a folder with a checkpoint is whole, and has the config of `source`."""
    own = Source.of(folder)
    for name in (tuned.FROZEN, tuned.TUNED):
        tuned.notes(own.require(name))
    theirs = dataclasses.asdict(read_config(own, None))
    ours = dataclasses.asdict(read_config(source, overrides))
    ignored = ("bos_token_id", "eos_token_id", "pad_token_id")
    _check_same(folder, theirs, {name: x for name, x in ours.items() if name not in ignored})


def last_notes(folder: Path) -> tuned.Notes | None:
    """Those of the last checkpoint, if there is one."""
    return tuned.notes(folder / tuned.TUNED) if (folder / tuned.TUNED).exists() else None


def fill(
    folder: Path,
    run: Identity,
    source: Source,
    overrides: Entries | None,
    frozen: Llama,
    bits: int,
) -> None:
    """Everything but the first checkpoint. Until that is written, a rerun does this again."""
    files.write_json(folder / _RUN, {"format": version_of(folder), "run": run})
    for name in _COPIED:
        if path := source.find(name):
            files.write_atomically(folder / name, path.read_bytes())
    files.write_json(folder / "config.json", tuned.config_for(source, bits, overrides))
    weights = {name: x for name, x in weights_of(frozen).items() if x is not None}
    tuned.write(folder / tuned.FROZEN, weights, {}, {})


def _check_owner(folder: Path, run: Identity) -> None:
    if not folder.exists():
        return
    if not (folder / _RUN).is_file():
        if set(folder.iterdir()) - {folder / _LOCK, *staging.stages_of(folder / _RUN)}:
            raise ValueError(f"{folder} is not empty, and holds no run; choose another --out")
        return
    theirs = Source.of(folder).json(_RUN).get("run")
    version = version_of(folder)
    if not isinstance(theirs, dict):
        raise ValueError(f"{folder / _RUN} is damaged: its run is {theirs!r:.80}")
    if version == 1:
        theirs = _from_version_1(theirs, run)
    _check_same(folder, theirs, {"method": run["method"]})  # Or else nearly all would be listed.
    _check_same(folder, theirs, run)


def _from_version_1(theirs: dict[str, object], run: Identity) -> dict[str, object]:
    if isinstance(attention := theirs.get("attention"), str):
        theirs = theirs | {"attention": attention.replace(" --summaries", "")}
    # The hash is optional, and with no texts to cut, the row's length decides nothing.
    unknown = {name: run[name] for name in ("weights_hash", "row_length")}
    return unknown | IMPLIED_IN_VERSION_1 | theirs


def _check_same(folder: Path, theirs: Identity, run: Identity) -> None:
    differences = [
        f"{name} {theirs.get(name)}, not {ours}"
        for name, ours in run.items()
        if json.dumps(theirs.get(name), sort_keys=True) != json.dumps(ours, sort_keys=True)
    ]
    if differences:
        raise ValueError(
            f"{folder} holds another run, which has {'; '.join(differences)}. Repeat its command "
            "to resume it, or choose another --out"
        )
