"""Write a tuned model's adapters in PEFT's format, with the base that they need.

The adapters were tuned on quantized weights. Those go, widened, into DIR/base.
"""

import argparse
from pathlib import Path

from anchor_jax.models import Llama, tokenizer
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
