"""Prefills real text through SmolLM2-135M with the compiled Hopper kernels executed in every layer.

Run it with `make emulate`. The yardstick is what bfloat16 costs the `xla` backend, as its KL from
float32. The kernels must be as near float32, within a tenth. And two runs that round independently
lie up to twice that KL apart, so the kernels must be no further than that from `xla`.

Then the last tokens are decoded again, one by one, from the cache that float32 left. So few say
little of a KL, so there the kernels' logits must be as near float32 in norm, within a half.
"""

import argparse
import sys

import jax
import numpy as np

from anchor_jax.evaluation import fidelity, texts
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.runtime.prefill import prefill_step
from anchor_jax.system import hardware, progress
from anchor_jax.testing.verify import relative_error
from tests import executor, support


def decoded(model, cache, tokens, count):
    """The logits after each of the last `count` tokens, less their mean."""
    cache = jax.tree.map(lambda x: x.astype(model.dtype) if x.ndim == 5 else x, cache.copy())
    cache, found = cache.truncate(len(tokens) - count), []
    for token in tokens[-count:]:
        logits, cache = prefill_step(model, np.int32([[token]]), np.int32([1]), cache, "decode")
        found.append(np.asarray(logits - logits.mean()))
    return np.concatenate(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1536, help="(%(default)s)")
    parser.add_argument("--decode", type=int, default=4, help="tokens to decode (%(default)s)")
    parser.add_argument("--model", default=support.SMOLLM2, help="(%(default)s)")
    args, gpu, clock = parser.parse_args(), executor.Gpu("H100"), progress.Stopwatch()

    def show_progress(kernel):
        if kernel in ("anchor_attend", "anchor_decode"):
            number = gpu.counts[kernel]["launches"]
            progress.note(f"{kernel}, launch {number}, after {clock.seconds:.0f} s")

    gpu.on_launch = show_progress
    runs, steps, tokenizer = {}, {}, Tokenizer.from_pretrained(args.model)
    for name, dtype, implementation in (
        ("float32", "float32", "xla"),
        ("xla", "bfloat16", "xla"),
        ("kernels", "bfloat16", gpu.driver("mosaic")),
    ):
        model = Llama.from_pretrained(args.model, dtype, implementation=implementation)
        tokens = texts.first_tokens(texts.read(None), tokenizer, model.config, args.tokens)
        with progress.stage(f"Prefilling {len(tokens):,} tokens: {name}"):
            hidden, density, _, cache = fidelity.whole_prefill(model, tokens)
            runs[name] = np.asarray(hidden, np.float32), float(density.mean())
        if name == "float32":
            exact, exact_cache = model, cache
        before = gpu.counts["anchor_decode"]["launches"]  # A dense last block is one too.
        with progress.stage(f"Decoding {args.decode} tokens: {name}"):
            steps[name] = decoded(model, exact_cache, tokens, args.decode)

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
    ours, theirs = (relative_error(steps[name], steps["float32"]) for name in ("kernels", "xla"))
    launches = gpu.counts["anchor_decode"]["launches"] - before
    print(
        f"decoded logits    off by {ours:.5f} (xla in bfloat16: {theirs:.5f}), {launches} launches"
    )
    has_decoded = launches == args.decode * exact.config.num_hidden_layers and ours <= 1.5 * theirs
    return int(not (error <= 2 * noise and own <= 1.1 * noise and has_decoded))


if __name__ == "__main__":
    sys.exit(main())
