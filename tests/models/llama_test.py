"""Llama as a Flax model: made from a config, taken apart, cast and saved."""

import contextlib
import dataclasses
import functools
import io
import json
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
import safetensors.numpy
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax import AnchorAttention, AnchorConfig
from anchor_jax.models import Llama, LlamaConfig, families
from anchor_jax.models.weights import saving
from anchor_jax.tuning import merge, split
from tests import support
from tests.models import toy
from tests.models.checkpoint_test import FAMILIES

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TOKENS = np.array([[3, 1, 4, 1, 5]])
assert_close = functools.partial(chex.assert_trees_all_close, atol=1e-5)


def random_model(seed=0, **changes):
    config = LlamaConfig(**SIZES | changes)
    return Llama(config, attention=None, dtype="float32", rngs=nnx.Rngs(seed))


class ConfigTest(parameterized.TestCase):
    def test_keywords_are_the_files_names(self):
        entries = support.TINY | {
            "rope_theta": 5e5,
            "rope_scaling": {"type": "linear", "factor": 2},
        }
        config = LlamaConfig(**entries)
        self.assertEqual(config, LlamaConfig.from_dict(entries | {"use_cache": True}))
        self.assertEqual(hash(config), hash(LlamaConfig.from_dict(config.to_dict())))
        self.assertNotEqual(config, dataclasses.replace(config, rope_scaling=None))
        self.assertEqual((config.head_dim, config.stop_tokens), (8, (257,)))

    def test_a_family_fills_in_what_is_left_out(self):
        config = LlamaConfig(model_type="qwen3", **SIZES)
        self.assertEqual((config.head_dim, config.max_position_embeddings), (128, 32768))

    @parameterized.parameters(
        ({"hiden_size": 3}, "hiden_size"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"sliding_window": 8}, "active sliding_window of 8"),
        ({"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 9}}, "not both"),
        ({"tie_word_embeddings": "false"}, "must be true or false"),
        ({"rms_norm_eps": -1}, "not negative"),
        ({"rope_scaling": "yarn"}, "must be JSON objects"),
    )
    def test_refuses(self, changes, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            LlamaConfig(**SIZES | changes)


class FlaxTest(absltest.TestCase):
    def test_random_weights_follow_the_seed(self):
        logits = [random_model(seed)(TOKENS) for seed in (0, 0, 1)]
        chex.assert_shape(logits, (1, 5, 50))
        chex.assert_tree_all_finite(logits)
        chex.assert_trees_all_equal(*logits[:2])
        self.assertGreater(np.abs(logits[0] - logits[2]).max(), 0.1)

    def test_the_constructor_says_what_it_needs(self):
        config = LlamaConfig(**SIZES)
        for arguments in ((config,), (config, AnchorConfig()), ("a/name",)):
            with self.assertRaisesRegex(TypeError, "from_pretrained"):
                Llama(*arguments)

    def test_its_layers_attend_through_the_module(self):
        model = random_model()
        self.assertIs(type(model.layers.self_attn), AnchorAttention)
        sparse = model.with_attention(AnchorConfig(step=1))
        self.assertEqual((sparse.layers.self_attn.config.step, model.attention), (1, None))
        sparse.implementation = "xla"
        self.assertEqual(
            (sparse.layers.self_attn.implementation, model.implementation), ("xla", None)
        )
        self.assertIs(sparse.layers.mlp.up_proj.weight, model.layers.mlp.up_proj.weight)

    def test_split_merge_jit_and_display(self):
        model = random_model()
        assert_close(nnx.merge(*nnx.split(model))(TOKENS), model(TOKENS))

        @nnx.jit
        @chex.assert_max_traces(n=1)
        def run(model):
            return model(TOKENS)

        for each in (model, random_model(1)):
            assert_close(run(each), each(TOKENS))
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            nnx.display(model)
        self.assertIn("AnchorAttention", shown.getvalue())

    @pytest.mark.slow
    def test_orbax(self):
        quantized = Llama.from_pretrained(support.tiny_folder(), attention=None, bits=4)
        for model, blank in (
            (random_model(), nnx.eval_shape(lambda: random_model(1))),
            (quantized, jax.tree.map(jnp.zeros_like, quantized)),
        ):
            (graph, target), path = nnx.split(blank), support.scratch(self) / "state"
            with orbax.checkpoint.StandardCheckpointer() as checkpointer:
                checkpointer.save(path, nnx.state(model))
                checkpointer.wait_until_finished()
                restored = nnx.merge(graph, checkpointer.restore(path, target))
            chex.assert_trees_all_equal(restored(TOKENS), model(TOKENS))

    def test_eval_shape_makes_no_weights(self):
        model = nnx.eval_shape(lambda: random_model(vocab_size=10**9))
        self.assertEqual(
            (model.embed_tokens.get_value().shape, model.dtype), ((10**9, 32), np.float32)
        )

    @pytest.mark.slow
    def test_a_cast_changes_the_dtype_and_the_cache(self):
        model = Llama.from_pretrained(support.tiny_folder(), "float32", None, bits=8)
        want, _ = model.prefill(TOKENS)
        cast = functools.partial(jax.tree.map, lambda x: x.astype(jnp.bfloat16))
        with self.assertRaisesRegex(TypeError, "cast only nnx.state"):
            cast(model).prefill(TOKENS)
        nnx.update(model, cast(nnx.state(model, nnx.Param)))
        logits, cache = model.prefill(TOKENS)
        self.assertEqual((model.dtype, cache.keys.dtype, model.bits), (jnp.bfloat16,) * 2 + (8,))
        np.testing.assert_allclose(logits, want, atol=0.2)


class SavingTest(parameterized.TestCase):
    @parameterized.parameters(*FAMILIES)
    def test_writes_what_transformers_wrote(self, name):
        source, folder = support.DATA / name, support.scratch(self) / "new"
        model = Llama.from_pretrained(source, "bfloat16")
        model.save_pretrained(folder)
        theirs = {}
        for path in source.glob("*.safetensors"):
            theirs |= safetensors.numpy.load_file(path)
        chex.assert_trees_all_equal(
            safetensors.numpy.load_file(folder / "model.safetensors"), theirs
        )
        self.assertEqual(Llama.from_pretrained(folder).config, model.config)
        files = [json.loads((x / "config.json").read_text()) for x in (folder, source)]
        self.assertEqual(*(x["architectures"] for x in files))

    @pytest.mark.slow
    def test_integers_and_adapters_become_plain_shards(self):
        weights, frozen = split(
            Llama.from_pretrained(support.tiny_folder(), "float32", None, bits=4)
        )
        model, folder = (
            merge({k: x + 0.1 for k, x in weights.items()}, frozen),
            support.scratch(self),
        )
        with mock.patch.object(saving, "_SHARD_BYTES", 200_000):
            model.save_pretrained(folder)
        self.assertLen(list(folder.glob("model-*-of-00003.safetensors")), 3)
        np.testing.assert_allclose(
            Llama.from_pretrained(folder, "float32", None)(TOKENS), model(TOKENS), atol=1e-4
        )
        with self.assertRaisesRegex(FileExistsError, "already holds a checkpoint"):
            model.save_pretrained(folder)

    def test_what_transformers_would_drop_is_refused_before_anything_is_written(self):
        extended, folder = random_model(), support.scratch(self) / "new"
        extended.layers.mlp.extra = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        for model, message in (
            (extended, r"no place for model\.layers\.mlp\.extra"),
            (random_model(model_type="qwen3", mlp_bias=True), "would ignore mlp_bias"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                model.save_pretrained(folder)
        self.assertFalse(folder.exists())


class FamilyTest(absltest.TestCase):
    def test_a_new_one_takes_one_file_and_one_entry(self):
        self.enter_context(mock.patch.dict(families.FAMILIES, toy=toy.FAMILY))
        model, folder = random_model(model_type="toy"), support.scratch(self)
        self.assertEqual(model.config.max_position_embeddings, 99)
        before = model(TOKENS)
        model.layers.self_attn.out.bias[...] += 1
        model.layers.self_attn.key_norm.weight[...] *= 2
        self.assertGreater(np.abs(model(TOKENS) - before).max(), 0.1)
        model.save_pretrained(folder)
        stored = safetensors.numpy.load_file(folder / "model.safetensors")
        self.assertIn("blocks.1.self_attn.k_norm.weight", stored)
        assert_close(Llama.from_pretrained(folder, "float32", None)(TOKENS), model(TOKENS))
        self.assertEqual(Llama.from_pretrained(folder, bits=8).bits, 8)


if __name__ == "__main__":
    absltest.main()
