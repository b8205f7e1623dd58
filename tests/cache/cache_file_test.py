"""What a cache's file holds, and which modules may go on from it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax import AnchorAttention, AnchorConfig, KVCache
from anchor_jax.models import Llama
from anchor_jax.selection.config import with_defaults
from tests import support

X = np.random.default_rng(0).standard_normal((2, 33, 16), np.float32)


def exact_weights(key, shape, dtype):
    """The same bits on every machine, as the stored file's hash needs."""
    return jax.random.randint(key, shape, -8, 9).astype(dtype) / 16


def layer(**settings):
    settings = {"rope_theta": 1e4, "config": None, "kernel_init": exact_weights} | settings
    return AnchorAttention(2, 16, **settings, rngs=nnx.Rngs(0))


def scaling_by(factor):
    return lambda x: x * factor


@dataclasses.dataclass(frozen=True)
class Options:
    tags: frozenset[str] = frozenset("abcdef")
    dtype: object = jnp.float32


class Own(nnx.Module):
    """A user's module, with every kind of static value."""

    def __init__(self, epsilon=1e-6, second=None, **static):
        self.blocks = nnx.List([layer(config=AnchorConfig()), layer(**second or {})])
        self.norm = nnx.RMSNorm(16, epsilon=epsilon, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
        usual = {"activation": jax.nn.silu, "gain": scaling_by(np.ones(2)), "options": Options()}
        usual |= {"clip": functools.partial(jnp.clip, max=1), "notes": {"My PIN": "is 4711"}}
        for name, value in (usual | static).items():
            setattr(self, name, nnx.static(value))


def save_own(path):
    model = Own()
    model.blocks[0].init_cache(1, 8).save(path, model)


class FileTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = support.scratch(self) / "cache"


class ContentsTest(FileTest):
    def test_nothing_that_was_cut_off_reaches_the_file(self):
        """In a ragged batch, under LongRoPE, whose cache has the tokens too."""
        model = Llama.from_pretrained(support.DATA / "phi3", "float32", None)
        tokens, lengths = support.random_tokens(3, 40) % 47 + 1, np.array([30, 7, 0])
        is_kept = np.arange(40) < lengths[:, None]
        saved = []
        for erased in (tokens, 48 - tokens):
            _, cache = model.prefill(np.where(is_kept, tokens, erased))
            cache.truncate(lengths).save(self.path, model)
            saved.append(safetensors.numpy.load_file(self.path))
        np.testing.assert_equal(*saved)
        np.testing.assert_array_equal(saved[0]["first_tokens"][:, :40], tokens * is_kept)
        np.testing.assert_array_equal(saved[0]["values"].any((0, 3, 4)), is_kept[:, :30])
        self.assertNotIn("capacity", saved[0])  # It would tell how much was cut off.

    def test_an_empty_file_may_be_made_private_first(self):
        self.path.touch(0o600)
        save_own(self.path)
        self.assertEqual(self.path.stat().st_mode & 0o777, 0o600)
        self.assertNotIn(b"PIN", self.path.read_bytes())
        self.assertNotIn(b"is 4711", self.path.read_bytes())


class LayerTest(FileTest):
    def assert_goes_on(self, cache, capacity):
        """From the first 32 rows of `X`."""
        self.assertEqual(cache.capacity, capacity)
        got, cache = nnx.jit(lambda f, c: f(X[:, 32:], cache=c, decode=True))(layer(), cache)
        np.testing.assert_allclose(got, nnx.jit(lambda f: f(X))(layer())[:, 32:], atol=1e-5)
        self.assertEqual(cache.lengths.tolist(), [33, 33])

    def test_it_continues_in_the_room_that_it_had(self):
        _, cache = nnx.jit(lambda f: f(X[:, :32], cache=f.init_cache(2, 64)))(layer())
        cache.save(self.path, layer())
        self.assertEqual(safetensors.numpy.load_file(self.path)["keys"].shape[2], 32)
        self.assert_goes_on(KVCache.load(self.path, layer()), 64)
        self.assertEqual(KVCache.load(self.path, layer(), capacity=99).capacity, 99)
        for capacity in (31, 64.0):
            with self.assertRaisesRegex(ValueError, "capacity must be an integer of at least 32"):
                KVCache.load(self.path, layer(), capacity=capacity)

    def test_version_1_opens_and_can_be_given_room(self):
        path = support.DATA / "cache_v1_layer.safetensors"
        self.assertEqual(KVCache.load(path, layer()).capacity, 32)
        self.assert_goes_on(KVCache.load(path, layer(), capacity=64), 64)

    @parameterized.parameters(
        ("rope_theta", {"rope_theta": 5e5}),
        ("rope_theta", {"rope_theta": None}),
        ("scaling", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("local_window_size", {"local_window_size": 8}),
        ("logits_soft_cap", {"logits_soft_cap": 30.0}),
        ("config", {"config": AnchorConfig()}),
        ("key.dtype", {"dtype": jnp.bfloat16}),
    )
    def test_another_setting_is_refused_by_name(self, name, setting):
        for make, place in ((layer, "model"), (lambda **x: Own(second=x), "model.blocks.1")):
            layer().init_cache(1, 8).save(self.path, make())
            with self.assertRaisesRegex(ValueError, rf"in its settings: .*{place}\._?{name}"):
                KVCache.load(self.path, make(**setting))

    @parameterized.parameters(
        ("norm.epsilon", {"epsilon": 1e-5}),
        ("activation", {"activation": jax.nn.gelu}),
        ("gain.factor", {"gain": scaling_by(np.zeros(2))}),
        ("clip.max", {"clip": functools.partial(jnp.clip, max=2)}),
        ("options.tags", {"options": Options(frozenset("a"))}),
        ("more", {"more": 2}),
    )
    def test_a_setting_around_the_layers_is_refused_by_name(self, name, setting):
        save_own(self.path)
        with self.assertRaisesRegex(ValueError, rf"in its settings: model\.{name};"):
            KVCache.load(self.path, Own(**setting))

    def test_the_same_module_takes_it_in_another_process_mode_and_spelling(self):
        support.finish(support.start(save_own, str(self.path), PYTHONHASHSEED="1"))
        second = {"rope_theta": 10000, "implementation": "xla", "precision": None}
        model = Own(second=second | {"param_dtype": "float32"})
        model.blocks[0].config = nnx.static(with_defaults(AnchorConfig()))
        model.dropout(X)
        model.eval()
        self.assertEqual(KVCache.load(self.path, nnx.merge(*nnx.split(model))).capacity, 8)

    def test_a_model_within_a_module_is_known_as_it_is_alone(self):
        def within(*settings):
            return [Llama.from_pretrained(support.DATA / "llama3", *settings)]

        layer().init_cache(1, 8).save(self.path, within("float32"))
        self.assertEqual(KVCache.load(self.path, within(None)).capacity, 8)
        with self.assertRaisesRegex(ValueError, "in its settings: model.0.attention;"):
            KVCache.load(self.path, within("float32", None))


if __name__ == "__main__":
    absltest.main()
