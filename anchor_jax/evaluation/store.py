"""Finished work on disk, so that a run resumes, and dense results serve every setting."""

import dataclasses
import hashlib
import io
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from anchor_jax.models import Llama
from anchor_jax.system import files, hardware, progress, tensors

_VERSION = 5  # Raise it when the same question would get another answer.


class Store:
    """A file for each result, named after the model's weights, the machine and the question."""

    def __init__(self, folder: Path, model: Llama, reuse: bool = True) -> None:
        self.reused = 0
        self._folder = folder
        self._reuse = reuse
        self._written: set[Path] = set()
        self._is_writable = True
        shape = dataclasses.asdict(model.config)
        if jax.process_count() > 1:
            return
        with progress.stage("Hashing the weights"):
            weights = tensors.digest(jax.tree.leaves(model))
        dtypes = (model.dtype.name, model.product_dtype.name)
        self._model = (_VERSION, hardware.describe(), shape, dtypes, weights)

    def array(self, question: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
        if jax.process_count() > 1:  # They must all take every step, so none may skip one.
            return compute()
        name = hashlib.sha256(repr((self._model, question)).encode()).hexdigest()[:32]
        path = self._folder / f"{name}.npy"
        if self._reuse or path in self._written:
            try:
                found = np.load(path)
            except (OSError, ValueError, EOFError):
                pass  # Not there, or damaged: compute it again.
            else:
                self.reused += 1
                return found
        result = compute()
        buffer = io.BytesIO()
        np.save(buffer, result)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            files.write_atomically(path, buffer.getvalue())
            self._written.add(path)
        except OSError as error:
            if self._is_writable:
                progress.note(f"Results cannot be saved, so this run will not resume: {error}")
            self._is_writable = False
        return result
