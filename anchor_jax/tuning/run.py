"""A whole run into a folder: starting or resuming, the checkpoints, and the held-out loss."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from anchor_jax.models import Llama, labels, prompt_format
from anchor_jax.models.hub import Source
from anchor_jax.models.labels import Labels
from anchor_jax.models.runtime.llama import read_config
from anchor_jax.models.spellings import Entries
from anchor_jax.models.weights import tuned
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.tuned import Notes, State
from anchor_jax.system import files, progress
from anchor_jax.tuning import data, folder, objective
from anchor_jax.tuning.backprop import Backprop
from anchor_jax.tuning.data import Example
from anchor_jax.tuning.loop import Quzo
from anchor_jax.tuning.method import Method, finite
from anchor_jax.tuning.objective import Scores
from anchor_jax.tuning.parts import merge, split
from anchor_jax.tuning.settings import Settings

METHODS: dict[str, Callable[[Settings, list[Example]], Method[Any]]] = {
    "quzo": Quzo,
    "backprop": Backprop,
}
_AVERAGED_STEPS = 25  # About so many make the running mean of the loss.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    out: Path
    source: Source
    overrides: Entries | None
    bits: int
    about: folder.Identity  # What else `load` does, which a resumed run must share.
    load: Callable[[Path | None], Llama]  # From a folder, or else from `source`.
    train: list[Example]
    held_out: list[Example]
    prompts: prompt_format.PromptFormat  # Of the examples.
    end_of_turn: int | None  # The token after a chat's completion.
    labels: Labels | None  # If any, the choices of every example, and of the model's answers.
    settings: Settings
    save_every: int

    def finish(self) -> tuple[Notes, int]:
        """Returns the last checkpoint's notes, and the step that this call started from."""
        identity = {
            "model": folder.fingerprint(self.source),
            "weights_hash": folder.weights_hash(self.source),
            "config_overrides": self.overrides,
            "bits": self.bits,
            **self.about,
            "labels": self.labels and list(self.labels.texts),
            "train": data.fingerprint(self.train),
            "eval": data.fingerprint(self.held_out),
            **self.settings.used(),
        }
        with folder.claimed(self.out, identity):
            notes = folder.last_notes(self.out)
            if notes is not None:
                folder.check_model(self.out, self.source, self.overrides)
                with self._writing(notes):
                    self._write_format()
            if notes is None:
                progress.note(self._method.describe())
                weights, frozen = self._split(None)
                state = self._method.first_state(weights)
                notes = self._start(identity, weights, state, frozen)
            elif (done := notes["steps_done"]) < self.settings.steps:
                progress.note(f"Resuming after step {done} of {self.settings.steps}.")
                with warnings.catch_warnings(action="ignore", category=tuned.UnfinishedWarning):
                    weights, frozen = self._split(self.out)
                state = tuned.read_state(self.out / tuned.TUNED, self._method.first_state(weights))
            else:
                progress.note(f"{self.out} has had all its steps already.")
                return notes, done
            return self._tune(weights, state, frozen, notes), notes["steps_done"]

    @functools.cached_property
    def _method(self) -> Method[Any]:
        return METHODS[self.settings.method](self.settings, self.train)

    def _split(self, name: Path | None) -> tuple[Weights, Llama]:
        settings = self.settings
        return split(self.load(name), full=settings.full, rank=settings.rank, seed=settings.seed)

    def _start(
        self, identity: folder.Identity, weights: Weights, state: State, frozen: Llama
    ) -> Notes:
        # If memory runs out, that should be now, while the folder is still free for a retry.
        try:
            finite(self._method.try_out(weights, frozen), "before tuning")
            before = self._evaluate(merge(weights, frozen), "before tuning")
        except FloatingPointError as error:
            raise FloatingPointError(
                f"{error}. Try a wider --dtype, and check that the model's weights are finite"
            ) from error
        notes: Notes = {"steps": self.settings.steps, "steps_done": 0}
        notes["eval_loss_before"] = before and before.loss
        notes["eval_accuracy_before"] = before and before.accuracy
        with progress.stage(f"Writing {self.out}"), self._writing(None):
            folder.fill(self.out, identity, self.source, self.overrides, frozen, self.bits)
            self._write_format()
            tuned.write(self.out / tuned.TUNED, weights, notes, state)
        return notes

    @contextlib.contextmanager
    def _writing(self, last: Notes | None) -> Iterator[None]:
        """Says what a write that fails leaves behind, which is the `last` checkpoint."""
        try:
            yield
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            kept = f"keeps step {last['steps_done']}" if last else "has no checkpoint yet"
            raise OSError(
                f"{cause}. {self.out} {kept}. Once it can be written, and its disk has room, the "
                "same command goes on from there"
            ) from error

    def _write_format(self) -> None:
        """Tells whatever loads the folder how to prompt the model, and what its answers may be."""
        own = Source.of(self.out)

        def update(name: str, entries: dict[str, object]) -> None:
            stored = own.json(name, required=False)
            if stored | entries != stored:
                files.write_json(self.out / name, stored | entries)

        update("tokenizer_config.json", {prompt_format.SECTION: self.prompts.to_json()})
        if labels.read(own) != self.labels:
            labels.write(self.out, self.labels)
        stops = read_config(own, None).stop_tokens
        if self.end_of_turn is not None and self.end_of_turn not in stops:
            # A new generation_config.json would hide the sampling that config.json sets.
            name = "generation_config.json" if own.find("generation_config.json") else "config.json"
            update(name, {"eos_token_id": [*stops, self.end_of_turn]})

    def _tune(self, weights: Weights, state: State, frozen: Llama, notes: Notes) -> Notes:
        """Takes the remaining steps."""
        start = notes["steps_done"]
        total = self.settings.steps
        average = notes.get("train_loss")
        steps = self._method.steps(weights, state, frozen, start)
        try:
            with progress.bar(steps, "Tuning", initial=start, total=total) as bar:
                for done, loss, batch, weights, state in bar:
                    average = _running_mean(average, loss, done)
                    bar.set_postfix_str(f"loss {average:.3f}", refresh=False)
                    if done % self.save_every and done < total:
                        continue
                    # A step sees the weights before its update, so these have not been tried yet.
                    finite(self._method.loss(weights, frozen, batch), f"after step {done}")
                    latest: Notes = {**notes, "steps_done": done, "train_loss": average}
                    if done == total:
                        after = self._evaluate(merge(weights, frozen), "after tuning")
                        latest["eval_loss_after"] = after and after.loss
                        latest["eval_accuracy_after"] = after and after.accuracy
                    with self._writing(notes):
                        needed = state if done < total else {}
                        tuned.write(self.out / tuned.TUNED, weights, latest, needed)
                    notes = latest
        except FloatingPointError as error:
            raise FloatingPointError(
                f"{error}. {self.out} keeps the weights of step {notes['steps_done']}. Try a lower "
                "--lr or a wider --dtype, with another --out"
            ) from error
        return notes

    def _evaluate(self, model: Llama, when: str) -> Scores | None:
        if not self.held_out:
            return None
        if any(example.choices for example in self.held_out):
            scores = objective.evaluate(model, self.held_out, self.settings.batch_size)
        else:
            scores = Scores(self._method.mean_loss(model, self.held_out), accuracy=None)
        finite(scores.loss, f"on --eval {when}")
        return scores


def _running_mean(mean: float | None, loss: float, steps: int) -> float:
    return loss if mean is None else mean + (loss - mean) / min(steps, _AVERAGED_STEPS)
