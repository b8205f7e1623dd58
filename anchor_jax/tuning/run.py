"""A whole run into a folder: starting or resuming, the checkpoints, and the held-out loss."""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Callable
from pathlib import Path

from anchor_jax.models import Llama, prompt_format
from anchor_jax.models.hub import Source
from anchor_jax.models.runtime.llama import read_config
from anchor_jax.models.spellings import Entries
from anchor_jax.models.weights import tuned
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.tuned import Notes
from anchor_jax.system import files, progress
from anchor_jax.tuning import data, folder, loop, objective
from anchor_jax.tuning.data import Example
from anchor_jax.tuning.parts import merge, split
from anchor_jax.tuning.settings import Settings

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
            "train": _fingerprint(self.train),
            "eval": _fingerprint(self.held_out),
            **vars(self.settings),
        }
        with folder.claimed(self.out, identity):
            notes = folder.last_notes(self.out)
            if notes is not None:
                folder.check_model(self.out, self.source, self.overrides)
                self._write_format()
            if notes is None:
                weights, frozen = self._split(None)
                notes = self._start(identity, weights, frozen)
            elif (done := notes["steps_done"]) < self.settings.steps:
                progress.note(f"Resuming after step {done} of {self.settings.steps}.")
                with warnings.catch_warnings(action="ignore", category=tuned.UnfinishedWarning):
                    weights, frozen = self._split(self.out)
            else:
                progress.note(f"{self.out} has had all its steps already.")
                return notes, done
            return self._tune(weights, frozen, notes), notes["steps_done"]

    def _split(self, name: Path | None) -> tuple[Weights, Llama]:
        settings = self.settings
        return split(self.load(name), full=settings.full, rank=settings.rank, seed=settings.seed)

    def _start(self, identity: folder.Identity, weights: Weights, frozen: Llama) -> Notes:
        # If memory runs out, that should be now, while the folder is still free for a retry.
        longest = sorted(self.train, key=lambda x: x.length)[-self.settings.batch_size :]
        loss = objective.loss(weights, frozen, data.stacked(longest, len(longest)))
        loop.finite(float(loss), "before tuning")
        before = self._evaluate(merge(weights, frozen), "before tuning")
        notes: Notes = {"steps": self.settings.steps, "steps_done": 0, "eval_loss_before": before}
        with progress.stage(f"Writing {self.out}"):
            folder.fill(self.out, identity, self.source, self.overrides, frozen, self.bits)
            self._write_format()
            tuned.write(self.out / tuned.TUNED, weights, notes)
        return notes

    def _write_format(self) -> None:
        """Tells whatever loads the folder how to prompt the model, and where its answers end."""
        own = Source.of(self.out)

        def update(name: str, entries: dict[str, object]) -> None:
            stored = own.json(name, required=False)
            if stored | entries != stored:
                files.write_json(self.out / name, stored | entries)

        update("tokenizer_config.json", {prompt_format.SECTION: self.prompts.to_json()})
        stops = read_config(own, None).stop_tokens
        if self.end_of_turn is not None and self.end_of_turn not in stops:
            # A new generation_config.json would hide the sampling that config.json sets.
            name = "generation_config.json" if own.find("generation_config.json") else "config.json"
            update(name, {"eos_token_id": [*stops, self.end_of_turn]})

    def _tune(self, weights: Weights, frozen: Llama, notes: Notes) -> Notes:
        """Takes the remaining steps."""
        start = notes["steps_done"]
        total = self.settings.steps
        average = notes.get("train_loss")
        steps = loop.steps(weights, frozen, self.train, self.settings, start)
        try:
            with progress.bar(steps, "Tuning", initial=start, total=total) as bar:
                for done, loss, batch, weights in bar:
                    average = _running_mean(average, loss, done)
                    bar.set_postfix_str(f"loss {average:.3f}", refresh=False)
                    if done % self.save_every and done < total:
                        continue
                    # A step sees the weights before its update, so these have not been tried yet.
                    loop.finite(float(objective.loss(weights, frozen, batch)), f"after step {done}")
                    latest: Notes = {**notes, "steps_done": done, "train_loss": average}
                    if done == total:
                        model = merge(weights, frozen)
                        latest["eval_loss_after"] = self._evaluate(model, "after tuning")
                    tuned.write(self.out / tuned.TUNED, weights, latest)
                    notes = latest
        except FloatingPointError as error:
            raise FloatingPointError(
                f"{error}. {self.out} keeps the weights of step {notes['steps_done']}. Try a lower "
                "--lr or a wider --dtype, with another --out"
            ) from error
        return notes

    def _evaluate(self, model: Llama, when: str) -> float | None:
        if not self.held_out:
            return None
        loss = objective.mean_loss(model, self.held_out, self.settings.batch_size)
        return loop.finite(loss, f"on --eval {when}")


def _running_mean(mean: float | None, loss: float, steps: int) -> float:
    return loss if mean is None else mean + (loss - mean) / min(steps, _AVERAGED_STEPS)


def _fingerprint(examples: list[Example]) -> str:
    """Of the tokens, so a file may be moved, or saved in another encoding."""
    digest = hashlib.sha256(json.dumps(examples).encode()).hexdigest()
    return f"{len(examples)} examples ({digest[:12]})"
