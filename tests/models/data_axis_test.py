"""A mesh's "data" axis splits the batch, and every result is that of one device."""

import functools
import re

import jax
import numpy as np
import pytest
from absl.testing import absltest
from jax.sharding import AxisType

from anchor_jax import AnchorConfig
from anchor_jax.models import KVCache, Llama, generate
from anchor_jax.models.decoder.forward import forward
from anchor_jax.models.runtime import cache as caches
from tests import support
from tests.models.loss_test import assert_trees_close

SPARSE = AnchorConfig(budget=0.3, step=1)


def mesh_of(*kinds, **sizes):
    types = tuple(AxisType[kind] for kind in kinds * (len(sizes) // len(kinds)))
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types)


def load(attention, mesh=None):
    return Llama.from_pretrained(support.tiny_folder(), "float32", attention, mesh=mesh)


def batch_of(size, length):
    """Every sequence has its own padding, its own segments and its own sum of weights."""
    rows, places = np.indices((size, length))
    return {
        "tokens": support.random_tokens(size, length),
        "mask": places >= rows * 7,
        "segment_ids": (places >= 11 + 9 * rows).astype(np.int32),
        "weights": (places % 3 * (1 + rows)).astype(np.float32),
    }


def training():
    """Returns a device's FLOPs and temporaries as one of four, over those of a lone one."""
    batch = batch_of(8, 128)
    step = jax.jit(jax.value_and_grad(lambda model, batch: model.loss(**batch)))

    def run(mesh, batch):
        model = load(None, mesh)
        compiled = step.lower(model, batch).compile()
        return jax.device_get(jax.tree.leaves(compiled(model, batch))), compiled

    def costs(compiled):
        return compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes

    batch["mask"][7] = False  # So that the first seven, which do not divide, have the same loss.
    wanted, alone = run(None, batch)

    mesh = mesh_of("Auto", data=4)
    on_data, split = run(mesh, jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data"))))
    assert "all-reduce" in split.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", split.as_text())

    mesh = mesh_of("Explicit", data=2, sequence=2, model=2)
    on_three, _ = run(mesh, {name: x[:7] for name, x in batch.items()})

    for got in (on_data, on_three):
        np.testing.assert_allclose(got[0], wanted[0], 2e-6)
        assert_trees_close(got[1:], wanted[1:])
    return np.divide(costs(split), costs(alone)).tolist()


def copied_sequences():
    """Between caches that are split, and caches that do not divide."""
    mesh = mesh_of("Explicit", data=2, model=2)

    def random_cache(size, capacity):
        keys, values = np.random.default_rng(size).random((2, 2, size, capacity, 2, 8), np.float32)
        return KVCache(keys, values, np.arange(size, dtype=np.int32) + size)

    for size, slot, source_size, source_slot in ((4, 0, 6, 4), (4, 3, 1, 0), (3, 1, 2, 1)):
        batch, source = random_cache(size, 12), random_cache(source_size, 9)
        placed = [caches.placed(x, mesh) for x in (batch, source)]
        got = caches.with_sequence(placed[0], slot, placed[1], source_slot, mesh)
        batch.keys[:, slot, :9] = source.keys[:, source_slot]
        batch.values[:, slot, :9] = source.values[:, source_slot]
        batch.lengths[slot] = source.lengths[source_slot]
        jax.tree.map(np.testing.assert_array_equal, got, batch)
        assert got.keys.addressable_shards[0].data.shape[1] == (2 if size == 4 else 3)


def inference(path):
    copied_sequences()

    def results(mesh):
        model = load(None, mesh)
        batch = batch_of(4, 45)
        tokens, mask = batch["tokens"], batch["mask"]
        last, cache = model.prefill(tokens, mask)
        held = cache.keys.addressable_shards[0].data.shape[1]
        cache.save(path, model)
        cache = caches.grown(KVCache.load(path, model), 64, mesh)
        more, _ = model.prefill(tokens[:, :5], cache=cache.copy().truncate(20))
        prompts = [row[:length].tolist() for row, length in zip(tokens, (9, 3, 14), strict=False)]
        return held, [
            last,
            more,
            model(tokens[:3], mask[:3]),
            generate(model, prompts, max_new_tokens=3),
        ]

    held, got = results(mesh_of("Explicit", data=2, model=2))
    assert held == 2
    for ours, wanted in zip(got, results(None)[1], strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-4)


def densities():
    with_densities = jax.jit(functools.partial(forward, densities=True))
    given = support.random_tokens(2, 600), np.array([600, 530])
    got, wanted = (
        with_densities(load(SPARSE, mesh), *given).records
        for mesh in (mesh_of("Auto", data=2), None)
    )
    assert wanted.min() < 1
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def command():
    flags = ("generate", "Why?", "--model", support.tiny_folder(), "--max-new-tokens=2")
    _, _, err = support.command(*flags, "--mesh=data=16")
    assert "--mesh data=8,sequence=1,model=1 would work" in err, err
    _, _, err = support.command(*flags, "--mesh=data=2,model=3")
    assert "data=2,sequence=3,model=1 would work" in err, err
    return [support.command_json(*flags, *more)["tokens"] for more in ([], ["--mesh=data=2"])]


def on_eight(function, *arguments):
    return support.finish(support.start(function, *arguments, JAX_NUM_CPU_DEVICES="8"))[0]


@pytest.mark.slow
class DataAxisTest(absltest.TestCase):
    def test_the_gradients_are_one_devices_and_the_work_is_split(self):
        np.testing.assert_array_less(on_eight(training), 0.35)

    def test_prefill_a_saved_cache_logits_and_generation(self):
        on_eight(inference, str(support.scratch(self) / "cache"))

    def test_what_a_pass_records(self):
        on_eight(densities)

    def test_the_command_line(self):
        self.assertEqual(*on_eight(command))


if __name__ == "__main__":
    absltest.main()
