"""Write a tuned model's adapters in PEFT's format, with the base that they need.

The adapters were tuned on quantized weights. Those go, widened, into DIR/base.
"""

import argparse
from pathlib import Path

from anchor_jax.models import Llama, labels, tokenizer
from anchor_jax.models.hub import Source
from anchor_jax.models.weights import adapter
from anchor_jax.op.checks import DTYPES
from anchor_jax.system import files, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="TUNED", help="a folder from tune")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--dtype", choices=DTYPES, default="float32", help="of the base (%(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    out = args.out.expanduser()
    source = Source.of(args.model)
    with progress.stage("Loading the weights"):
        model = Llama.from_pretrained(args.model, args.dtype, None)
    with progress.stage(f"Writing {out}"):
        model.save_adapter(out)
        for name in (*tokenizer.FILES, "generation_config.json"):
            if path := source.find(name):
                files.write_atomically(out / adapter.BASE / name, path.read_bytes())
    print(f"The adapter is in {out}. It needs the base in {out / adapter.BASE}, which holds the")
    print(f"{model.bits}-bit weights that it was tuned on. The original gives other logits.")
    if (held_to := model._generation.labels) is not None:
        _pass_on(held_to, out)


def _pass_on(held_to: labels.Labels, out: Path) -> None:
    """A model that was tuned on labels only ranks them, so transformers must be held to them."""
    labels.write(out, held_to)
    if (fields := labels.for_transformers(held_to)) is None:
        print("It was tuned on labels that no generation config can express. To get one from")
        print(f"transformers, give generate a prefix_allowed_tokens_fn over {out / labels.FILE},")
        print('as in "Labels" of docs/tuning.md.')
        return
    name = "generation_config.json"
    stored = Source.of(out / adapter.BASE).json(name, required=False)
    files.write_json(out / adapter.BASE / name, stored | fields)
    print(f"The base's {name} makes transformers' generate answer with a label.")
