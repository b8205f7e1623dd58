"""Prefills real text through SmolLM2-135M with the compiled Hopper kernels executed in every layer.

Run it with `make emulate`. The yardstick is what bfloat16 costs the `xla` backend, as its KL from
float32. The kernels must be as near float32, within a tenth. And two runs that round independently
lie up to twice that KL apart, so the kernels must be no further than that from `xla`.
"""

import argparse
import sys

import numpy as np

from anchor_jax.evaluation import fidelity, texts
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.system import hardware, progress
from tests import executor, support


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1536, help="(%(default)s)")
    parser.add_argument("--model", default=support.SMOLLM2, help="(%(default)s)")
    args, gpu, clock = parser.parse_args(), executor.Gpu("H100"), progress.Stopwatch()

    def show_progress(kernel):
        if kernel == "anchor_attend":  # A layer's dense last block is a launch of its own.
            progress.note(f"Launch {gpu.counts[kernel]['launches']}, after {clock.seconds:.0f} s")

    gpu.on_launch = show_progress
    runs, tokenizer = {}, Tokenizer.from_pretrained(args.model)
    for name, dtype, implementation in (
        ("float32", "float32", "xla"),
        ("xla", "bfloat16", "xla"),
        ("kernels", "bfloat16", gpu.driver("mosaic")),
    ):
        model = Llama.from_pretrained(args.model, dtype, implementation=implementation)
        tokens = texts.first_tokens(texts.read(None), tokenizer, model.config, args.tokens)
        with progress.stage(f"Prefilling {len(tokens):,} tokens: {name}"):
            hidden, density = fidelity.whole_prefill(model, tokens)[:2]
            runs[name] = np.asarray(hidden, np.float32), float(density.mean())
        if name == "float32":
            exact = model

    def kl(name, other):
        return fidelity.compare(exact, tokens, runs[name][0], runs[other][0])["kl"]

    error, own, noise = kl("kernels", "xla"), kl("kernels", "float32"), kl("xla", "float32")
    print(f"{args.model}, {len(tokens):,} tokens, {clock.seconds:.0f} s on {hardware.describe()}")
    print("Compiled for an H100 and executed in NumPy, not run on a GPU:")
    for name, counts in gpu.counts.items():
        print(
            f"  {name:14} {counts['launches']:3} launches {counts['instructions']:13,} instructions"
        )
    print(f"density           {runs['kernels'][1]:.4f} (xla: {runs['xla'][1]:.4f})")
    print(f"KL from xla       {error:.5f} nats (bfloat16's noise: up to {2 * noise:.5f})")
    print(f"KL from float32   {own:.5f} nats (xla in bfloat16: {noise:.5f})")
    return int(not (error <= 2 * noise and own <= 1.1 * noise))


if __name__ == "__main__":
    sys.exit(main())
