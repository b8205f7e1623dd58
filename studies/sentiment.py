"""Two-label sentiment, as records for `tune`, or tuned in a way that the command does not offer.

    python -m studies.sentiment FILE.tsv > FILE.jsonl
    python -m studies.sentiment TEST.tsv --model MODEL --tune grzo TRAIN.tsv

Each line of a TSV file is a sentence, a tab, and 0 (negative) or 1 (positive), as in SST-2.
"""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence

from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.system import files, hardware, progress
from anchor_jax.tuning import data, loop, merge, objective, split
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.method import Progress
from anchor_jax.tuning.settings import PAPER, Settings
from studies import grzo

_LABELS = {"0": " terrible", "1": " great"}


def records(path: str) -> list[dict[str, str]]:
    found = []
    for number, line in enumerate(files.read_text(path).rstrip().split("\n"), 1):
        sentence, tab, label = line.rpartition("\t")
        if not tab or label not in _LABELS:
            raise ValueError(f"{path}, line {number} must end in a tab and then 0 or 1")
        found.append({"prompt": f"{sentence} It was", "completion": _LABELS[label]})
    return found


def _mezo_steps(
    tuned: Weights, frozen: Llama, examples: Sequence[Example], settings: Settings
) -> Iterator[Progress[Batch]]:
    unrounded = dataclasses.replace(settings, perturbation_bits=None)
    return loop.steps(tuned, frozen, examples, unrounded)


METHODS = {"mezo": _mezo_steps, "grzo": grzo.steps}


def tuned_by(
    method: str, model: Llama, examples: Sequence[Example], settings: Settings
) -> tuple[Llama, float]:
    """The tuned model, and the mean training loss of the last third of its steps."""
    tuned, frozen = split(model, rank=settings.rank, seed=settings.seed)
    steps = METHODS[method](tuned, frozen, examples, settings)
    losses = []
    for step in progress.bar(steps, "Tuning", total=settings.steps):
        losses.append(step.loss)
        tuned = step.tuned
    return merge(tuned, frozen), statistics.fmean(losses[2 * len(losses) // 3 :])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", metavar="TEST.tsv")
    parser.add_argument("--model", help="score it; without, print the file as `tune`'s records")
    parser.add_argument("--bits", type=int)
    parser.add_argument("--tune", nargs=2, metavar=("|".join(METHODS), "TRAIN.tsv"))
    parser.add_argument("--steps", type=int, default=PAPER.steps)
    parser.add_argument("--lr", type=float, default=PAPER.lr)
    args = parser.parse_args(argv)
    if args.tune and (args.tune[0] not in METHODS or not args.model):
        parser.error(f"--tune needs --model, and one of {[*METHODS]}")
    if not args.model:
        print("\n".join(map(json.dumps, records(args.test))))
        return
    clock = progress.Stopwatch()
    tokenizer = Tokenizer.from_pretrained(args.model)

    def examples(path: str) -> list[Example]:
        choices = list(_LABELS.values())
        return [
            data.encode(tokenizer, x["prompt"], x["completion"], choices) for x in records(path)
        ]

    test = examples(args.test)
    model = Llama.from_pretrained(args.model, attention=None, bits=args.bits)
    train_loss = None
    if args.tune:
        method, train = args.tune
        settings = dataclasses.replace(PAPER, steps=args.steps, lr=args.lr)
        model, train_loss = tuned_by(method, model, examples(train), settings)
    scores = objective.evaluate(model, test, PAPER.batch_size)._asdict()
    about = {"train_loss": train_loss, "seconds": clock.seconds, "hardware": hardware.describe()}
    print(json.dumps(scores | about))


if __name__ == "__main__":
    main()
