"""Prefill a text sparsely and densely, and compare the two."""

import argparse

from anchor_jax.cli import options
from anchor_jax.evaluation import fidelity, texts
from anchor_jax.system import hardware, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="(Python's language reference)")
    parser.add_argument(
        "--tokens",
        type=options.positive(int),
        metavar="N",
        help=f"use the first N tokens (all of FILE, or {texts.DEFAULT_TOKENS})",
    )
    options.add_json(parser)
    options.add_model(parser)


def run(args: argparse.Namespace) -> None:
    text = texts.read(args.file)
    config, tokenizer = options.inspect_model(args)
    tokens = texts.first_tokens(text, tokenizer, config, args.tokens)
    model = options.load_model(args)
    sparse = fidelity.timed_prefill(model, tokens, "sparse")
    dense = fidelity.timed_prefill(model.with_attention(None), tokens, "dense")
    with progress.stage("Comparing the logits"):
        scores = fidelity.compare(model, tokens, sparse.hidden, dense.hidden)

    runs = {"sparse": sparse, "dense": dense}
    next_text = {name: tokenizer.spell(run.next_token) for name, run in runs.items()}
    backend = options.backend(args, config.head_dim)
    density = float(sparse.density.mean())
    speedup = dense.seconds / sparse.seconds
    if args.json:
        options.print_json(
            {
                "model": args.model,
                "tokens": len(tokens),
                "dtype": model.dtype.name,
                "product_dtype": model.product_dtype.name,
                "bits": model.bits,
                "backend": backend,
                "hardware": hardware.describe(),
                **options.setting_fields(args),
                "density": density,
                **scores,
                "speedup": speedup,
                **{
                    name: {
                        "seconds": run.seconds,
                        "compile_seconds": run.compile_seconds,
                        "next_token": next_text[name],
                        "next_token_id": run.next_token,
                    }
                    for name, run in runs.items()
                },
            }
        )
        return
    print(f"{args.model}, {len(tokens):,} tokens, {options.precision(model)}")
    print(f"{options.flags(args)}; {backend} backend; {hardware.describe()}\n")
    options.print_table(
        [["", "prefill", "compile", "next token"]]
        + [
            [name, f"{run.seconds:.2f} s", f"{run.compile_seconds:.1f} s", repr(next_text[name])]
            for name, run in runs.items()
        ]
    )
    print(f"\nspeedup          {speedup:.2f}x")
    print(f"density          {density:.3f}")
    print(f"KL from dense    {scores['kl']:.4f} nats, from position {scores['from_position']}")
    print(f"top-1 agreement  {scores['top1_agreement']:.1%}")
