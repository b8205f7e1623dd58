"""The long-context families, against transformers' values for tiny random checkpoints."""

import functools
import json
import re
import shutil

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax import AnchorConfig
from anchor_jax.evaluation import calibrate, measure
from anchor_jax.models import Llama, LlamaConfig, generate, score
from anchor_jax.tuning import merge, split
from tests import support

NAMES = ("gemma3", "phi3", "smollm3", "olmo3", "qwen3_moe", "mistral_window", "qwen2_window")
NAMES += ("granite", "granite4", "ministral")
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)


def load(name, attention=None, **options):
    return Llama.from_pretrained(support.DATA / name, "float32", attention, **options)


def golden(name):
    return np.load(support.DATA / name / "golden.npz")


def config_file(name):
    return json.loads((support.DATA / name / "config.json").read_text())


class FamilyTest(parameterized.TestCase):
    @parameterized.named_parameters((name, name) for name in NAMES)
    @pytest.mark.slow
    def test_one_pass_chunks_padding_and_decoding(self, name):
        model, want = load(name), golden(name)
        tokens = want["tokens"]
        assert_close(model(tokens)[0, ::8], want["logits"])

        batch = np.concatenate([tokens, np.roll(tokens, 140)])
        mask = np.arange(200) >= np.array([[0], [140]])
        assert_close(model.prefill(batch, mask, chunk_size=64)[0], want["lasts"][[3, 0]])

        found = generate(model, tokens[:, :60], max_new_tokens=12)
        self.assertEqual(found, [want["greedy"].tolist()])

    @parameterized.parameters(*NAMES)
    def test_saving_writes_what_transformers_wrote(self, name):
        model, folder = (
            Llama.from_pretrained(support.DATA / name, "bfloat16"),
            support.scratch(self),
        )
        model.save_pretrained(folder)
        ours, theirs = (
            safetensors.numpy.load_file(x / "model.safetensors")
            for x in (folder, support.DATA / name)
        )
        np.testing.assert_equal(ours, theirs)
        self.assertEqual(Llama.from_pretrained(folder).config, model.config)
        saved = json.loads((folder / "config.json").read_text())
        for entry in ("bos_token_id", "pad_token_id"):  # If absent, they get the family's default.
            self.assertEqual(saved[entry], config_file(name)[entry])

    @parameterized.parameters("phi3", "qwen3_moe")
    def test_quantized_weights_give_what_they_give_widened(self, name):
        model, folder, tokens = load(name, bits=4), support.scratch(self), golden(name)["tokens"]
        model.save_pretrained(folder)
        assert_close(model(tokens), Llama.from_pretrained(folder, "float32", None)(tokens))

    @pytest.mark.slow
    def test_calibrate_and_eval_count_the_global_layers(self):
        longer = {"config_overrides": {"max_position_embeddings": 1024}}
        model, tokens = (
            load("qwen2_window", AnchorConfig(step=1), **longer),
            np.arange(1024) ** 2 % 47,
        )
        model = model.with_attention(calibrate(model, tokens, density=0.9))
        report = measure(model, tokens)
        self.assertEqual(report.densities[1].tolist(), [1] * 4)
        self.assertAlmostEqual(report.density, report.densities[0].mean())
        self.assertBetween(report.density, 0.85, 0.99)
        with self.assertRaisesRegex(ValueError, "every layer of this mistral model"):
            calibrate(load("mistral_window", **longer), tokens, density=0.9)


class LongRopeTest(absltest.TestCase):
    def test_a_cache_follows_its_sequence_across_the_switch_and_back(self):
        model, want = load("phi3"), golden("phi3")
        tokens, cache = want["tokens"], None
        for start, stop, last in zip(
            (0, 60, 64, 65), (60, 64, 65, 200), want["lasts"], strict=True
        ):
            logits, cache = model.prefill(tokens[:, start:stop], cache=cache, max_length=256)
            assert_close(logits[0], last)
        logits, _ = model.prefill(tokens[:, 50:60], cache=cache.truncate(50))
        assert_close(logits[0], want["lasts"][0])

    def test_scores_across_the_switch_are_those_of_the_whole_sequence(self):
        model, tokens = load("phi3"), golden("phi3")["tokens"]
        before = score(model, tokens[0, :60], [tokens[0, 60:63]])
        across, after = score(model, tokens[0, :60], [tokens[0, 60:], tokens[0, 60:63]])
        logprobs = np.asarray(jax.nn.log_softmax(model(tokens)))[0, 59:-1]
        assert_close(across.logprobs, logprobs[np.arange(len(logprobs)), tokens[0, 60:]])
        np.testing.assert_array_equal(after.logprobs, before[0].logprobs)

    def test_under_jit_a_stale_cache_gives_nan(self):
        model, tokens = load("phi3"), golden("phi3")["tokens"]
        cache = model.prefill(tokens[:, :60], max_length=256)[1]
        run = jax.jit(lambda cache: model.prefill(tokens[:, 60:70], cache=cache, max_length=256)[0])
        self.assertTrue(np.isnan(run(cache)).all())


class ExpertsTest(absltest.TestCase):
    def test_stacked_experts_load_as_separate_ones_do(self):
        folder = shutil.copytree(support.DATA / "qwen3_moe", support.scratch(self) / "model")
        file = folder / "model.safetensors"
        separate = safetensors.numpy.load_file(file)
        stacked = safetensors.numpy.load_file(support.DATA / "qwen3_moe_stacked.safetensors")
        gate_up = "model.layers.1.mlp.experts.gate_up_proj"
        safetensors.numpy.save_file(stacked, file)
        for bits in (None, 4):
            got = Llama.from_pretrained(folder, "float32", None, bits=bits)
            chex.assert_trees_all_equal(*map(jax.tree.leaves, (got, load("qwen3_moe", bits=bits))))
        for stored, message in (
            (stacked | {gate_up: stacked[gate_up].mT.copy()}, r"gate_up_proj is \(6, 32, 16\)"),
            (stacked | separate, "is in both"),
            ({name: x for name, x in stacked.items() if name != gate_up}, "lacks tensors"),
        ):
            safetensors.numpy.save_file(stored, file)
            with self.assertRaisesRegex(ValueError, message):
                Llama.from_pretrained(folder)

    @pytest.mark.slow
    def test_the_router_and_the_experts_have_gradients(self):
        slopes = nnx.grad(lambda model: model([[1, 2, 3]])[..., 0].sum())(load("qwen3_moe"))
        for x in jax.tree.leaves(slopes["layers"]["mlp"]):
            self.assertBetween(np.abs(x).max(), 1e-6, 1e6)


class SpellingTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_gemma_beside_a_vision_model_in_the_older_spelling(self):
        folder, text = support.scratch(self), config_file("gemma3")
        stored = safetensors.numpy.load_file(support.DATA / "gemma3" / "model.safetensors")
        stored = {f"language_model.{name}": x for name, x in stored.items()}
        stored["vision_tower.vision_model.head.weight"] = np.ones(3)
        safetensors.numpy.save_file(stored, folder / "model.safetensors")
        for name in (
            "rope_parameters",
            "layer_types",
            "_sliding_window_pattern",
            "hidden_activation",
        ):
            del text[name]
        text |= {"rope_theta": 500, "rope_local_base_freq": 100, "sliding_window_pattern": 3}
        text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
        (folder / "config.json").write_text(
            json.dumps({"model_type": "gemma3", "text_config": text})
        )
        want = golden("gemma3")
        assert_close(
            Llama.from_pretrained(folder, "float32", None)(want["tokens"])[0, ::8], want["logits"]
        )

    @parameterized.parameters(
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"final_logit_softcapping": 30.0}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("qwen3_moe", {"num_experts_per_tok": 7}),
        ("smollm3", {"no_rope_layers": [1]}),
        ("smollm3", {"partial_rotary_factor": 0.5}),
        ("olmo3", {"num_hidden_layers": 10**12}),
        ("olmo3", {"num_experts": 4}),
        ("granite", {"sliding_window": 24}),
        ("granite", {"logits_scaling": 0}),
        ("granite4", {"num_local_experts": 8}),
        ("granite4", {"position_embedding_type": "alibi"}),
        ("qwen2", {"dual_chunk_attention_config": True}),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": "8k"}}),
        ("phi3", {"is_causal": False}),
        ("phi3", {"attention_bias": True}),
    )
    def test_a_key_that_is_not_honoured_is_refused_by_name(self, name, change):
        with self.assertRaisesRegex(ValueError, next(iter(change))):
            LlamaConfig.from_dict(config_file(name) | change)

    @parameterized.parameters((["attention", "mamba"],), (["linear_attention"] * 2,), (None,))
    def test_mamba_layers_are_refused(self, kinds):
        with self.assertRaisesRegex(ValueError, "Mamba layers are not supported"):
            LlamaConfig.from_dict(config_file("granite4") | {"layer_types": kinds})

    def test_a_mistral_with_layer_types_is_a_ministral(self):
        file = config_file("ministral")
        for model_type in ("mistral", "ministral"):
            config = LlamaConfig.from_dict(file | {"model_type": model_type})
            self.assertEqual([x.sliding_window for x in config.layers], [None, 24])
        self.assertEqual(config.to_dict()["architectures"], file["architectures"])

    def test_dual_chunk_attention_loads_at_its_native_context(self):
        """With the entries of Qwen2.5-7B-Instruct-1M."""
        name, original = "dual_chunk_attention_config", "original_max_position_embeddings"
        dual = {"chunk_size": 262144, "local_size": 8192, original: 262144}
        plain = support.TINY | {"model_type": "qwen2", "max_position_embeddings": 1010000}
        config = LlamaConfig.from_dict(plain | {name: dual})
        self.assertEqual(config, LlamaConfig.from_dict(plain, {"max_position_embeddings": 262144}))
        self.assertEqual(LlamaConfig.from_dict(config.to_dict()), config)
        for overrides, context in (
            ({name: dual | {original: 131072}}, 131072),
            ({name: {"chunk_size": 2**21}}, 1010000),
            ({name: None}, 1010000),
            ({"max_position_embeddings": 300000}, 300000),
        ):
            config = LlamaConfig.from_dict(plain | {name: dual}, overrides)
            self.assertEqual(config.max_position_embeddings, context)

    def test_granites_entries_change_nothing_in_another_family(self):
        more = {"logits_scaling": 2.0, "position_embedding_type": "absolute"}
        self.assertEqual(*map(LlamaConfig.from_dict, (support.TINY | more, support.TINY)))

    def test_yarn_as_transformers_reads_it(self):
        def rope(more, **top):
            scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
            return LlamaConfig.from_dict(support.TINY | {"rope_scaling": scaling | more} | top).rope

        self.assertEqual(rope({"attn_factor": 0.87}), rope({}))
        self.assertEqual(rope({"mscale": 0.7, "mscale_all_dim": 0}), rope({}))
        original = {"original_max_position_embeddings": 512}
        self.assertEqual(rope({}, **original), rope(original))
        self.assertNotEqual(rope({}), rope(original))

    def test_tied_embeddings_stored_as_the_head(self):
        folder = shutil.copytree(support.DATA / "llama3", support.scratch(self) / "model")
        stored = safetensors.numpy.load_file(folder / "model.safetensors")
        stored["lm_head.weight"] = stored.pop("model.embed_tokens.weight")
        safetensors.numpy.save_file(stored, folder / "model.safetensors")
        np.testing.assert_array_equal(
            Llama.from_pretrained(folder, "float32").embed_tokens[...],
            load("llama3").embed_tokens[...],
        )


class AdapterTest(parameterized.TestCase):
    @parameterized.parameters("phi3", "qwen3_moe", "gemma3")
    def test_the_base_and_the_adapter_add_up_to_the_model(self, name):
        """By PEFT's formula: `weight + alpha / r * B @ A`."""
        weights, frozen = split(load(name, bits=4), rank=2)
        random, folder = np.random.default_rng(0), support.scratch(self)
        model = merge(
            {k: np.float32(random.normal(size=x.shape)) for k, x in weights.items()}, frozen
        )
        model.save_adapter(folder / "out")
        model.save_pretrained(folder / "merged")
        settings = json.loads((folder / "out" / "adapter_config.json").read_text())
        base, adapter, merged = (
            safetensors.numpy.load_file(folder / x)
            for x in (
                "out/base/model.safetensors",
                "out/adapter_model.safetensors",
                "merged/model.safetensors",
            )
        )
        for stored, want in merged.items():
            module = stored.removesuffix(".weight")
            if (kind := module.rpartition(".")[2]) in settings["target_modules"]:
                a, b = (adapter.pop(f"base_model.model.{module}.lora_{x}.weight") for x in "AB")
                self.assertLen(a, settings["rank_pattern"].get(kind, settings["r"]))
                base[stored] += (
                    settings["alpha_pattern"].get(kind, settings["lora_alpha"]) / len(a) * b @ a
                )
            assert_close(base[stored], want)
        self.assertEmpty(adapter)
        with self.assertRaisesRegex(ValueError, "no adapters to export"):
            load(name).save_adapter(folder / "none")

    def test_gemmas_adapter_fits_the_original_with_images_and_the_base_without(self):
        """PEFT adapts the modules that the settings select, and gives each the tensors so named."""
        folder, random = support.scratch(self), np.random.default_rng(0)
        original = shutil.copytree(support.DATA / "gemma3", folder / "original")
        with_images = {"model_type": "gemma3", "text_config": config_file("gemma3")}
        (original / "config.json").write_text(json.dumps(with_images))
        model = Llama.from_pretrained(original, "float32", None, bits=4)
        self.assertEqual(model._identity(), load("gemma3", bits=4)._identity())
        weights, frozen = split(model, rank=2)
        weights = {name: np.float32(random.normal(size=x.shape)) for name, x in weights.items()}
        merge(weights, frozen).save_adapter(folder)
        settings = json.loads((folder / "adapter_config.json").read_text())
        adapter = safetensors.numpy.load_file(folder / "adapter_model.safetensors")
        for modules in json.loads((support.DATA / "gemma3_modules.json").read_text()).values():
            found = {}
            for module in modules:
                if re.fullmatch(settings["target_modules"], module):
                    kind = module.rpartition(".")[2]
                    up = adapter[f"base_model.model.{module}.lora_B.weight"]
                    found.setdefault(f"{kind}.lora_b", []).append(up)
            np.testing.assert_equal(found, {k: list(x) for k, x in weights.items() if "_b" in k})


if __name__ == "__main__":
    absltest.main()
