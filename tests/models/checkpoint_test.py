"""Loading: every family matches transformers, and what cannot be run right is refused by name."""

import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama
from anchor_jax.models.config import LlamaConfig
from tests import support

FAMILIES = ("llama2", "llama3", "llama_biased", "qwen2", "qwen3", "mistral")


def growth_while_loading(folder):
    def kib(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Llama.from_pretrained(support.DATA / "llama3", "bfloat16")  # Starts up XLA.
    before = kib("VmRSS")
    jax.block_until_ready(Llama.from_pretrained(folder, "bfloat16"))
    return (kib("VmHWM") - before) * 1024


class FamilyTest(parameterized.TestCase):
    @parameterized.named_parameters((name, name) for name in FAMILIES)
    @pytest.mark.oldest_jax
    def test_matches_transformers(self, name):
        golden = np.load(support.DATA / name / "golden.npz")
        model = Llama.from_pretrained(support.DATA / name, "float32", attention=None)
        np.testing.assert_allclose(model(golden["tokens"])[0, ::8], golden["logits"], atol=1e-3)

    @parameterized.parameters(*FAMILIES)
    def test_both_spellings_of_rope(self, name):
        new = json.loads((support.DATA / name / "config.json").read_text())
        old = dict(new)
        scaling = dict(old.pop("rope_parameters"))
        old["rope_theta"], scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
        old["rope_scaling"] = None if scaling["type"] == "default" else scaling
        self.assertEqual(LlamaConfig.from_dict(old), LlamaConfig.from_dict(new))

    def test_overrides_keep_the_base_and_extend_the_context(self):
        file = support.TINY | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
        yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
        config = LlamaConfig.from_dict(file, {"rope_scaling": yarn})
        self.assertEqual(config.max_position_embeddings, 16384)
        self.assertAlmostEqual(config.rope.radians[-1], 1e6 ** (-6 / 8) / 4, places=12)

    def test_a_window_that_is_off_or_never_reached_is_fine(self):
        for changes in (
            {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": False},
            {"model_type": "mistral", "sliding_window": 4096},
        ):
            self.assertEqual(LlamaConfig.from_dict(support.TINY | changes).head_dim, 8)

    @absltest.skipUnless(os.path.exists("/proc/self/status"), "reads Linux's memory counters")
    @pytest.mark.slow
    def test_loading_holds_one_copy(self):
        wide = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 24}
        folder = support.write_checkpoint(support.scratch(self), jnp.bfloat16, **wide)
        growth, _ = support.finish(support.start(growth_while_loading, str(folder)))
        self.assertBetween(growth / (folder / "model.safetensors").stat().st_size, 0.9, 1.3)


class RefusalTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = shutil.copytree(support.tiny_folder(), support.scratch(self) / "model")
        self.file = self.folder / "model.safetensors"

    def assert_refused(self, message, **options):
        with self.assertRaisesRegex((ValueError, OSError), message):
            Llama.from_pretrained(self.folder, **options)

    @parameterized.parameters(
        ({"sliding_window": 512}, "active sliding_window"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "model_type 'mixtral'"),
        ({"model_type": "gemma"}, "model_type 'gemma'"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "RoPE type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs low_freq_factor"),
        ({"rope_scaling": {"factor": 8}}, "'factor' is not supported with type 'default'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
        ({"sliding_window": "9"}, "sliding_window must be a number"),
        ({"hidden_size": None}, "hidden_size must be a positive integer"),
        ({"num_key_value_heads": 3}, "must divide num_attention_heads"),
        ({"intermediate_size": 96}, r"mlp.\w+.weight is \("),
        ({"num_hidden_layers": 3}, "lacks tensors.*layers.2"),
        ({"attention_bias": False}, "unexpected tensors.*k_proj.bias"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    )
    def test_config(self, changes, message):
        (self.folder / "config.json").write_text(json.dumps(support.TINY | changes))
        self.assert_refused(message)

    def test_misspelt_override(self):
        self.assert_refused("max_positions", config_overrides={"max_positions": 9})

    def test_dtype(self):
        self.assert_refused("dtype must be one of", dtype="int8")

    def test_truncated_file(self):
        self.file.write_bytes(self.file.read_bytes()[:-100])
        self.assert_refused("model.safetensors is truncated")

    def test_integer_tensor(self):
        tensors = safetensors.numpy.load_file(self.file)
        safetensors.numpy.save_file(
            tensors | {"model.norm.weight": np.ones(64, np.int8)}, self.file
        )
        self.assert_refused("model.norm.weight is I8")

    def test_missing_shard(self):
        self.folder = shutil.copytree(support.DATA / "qwen2", self.folder / "qwen2")
        (self.folder / "model-00002-of-00002.safetensors").unlink()
        self.assert_refused("has no model-00002-of-00002.safetensors")

    def test_missing_folder(self):
        self.folder /= "absent"
        self.assert_refused("neither a folder nor a hub name")

    def test_unreachable_hub(self):
        self.folder = "someone/something"
        with mock.patch.object(huggingface_hub, "hf_hub_download", side_effect=OSError("no route")):
            self.assert_refused("could not be fetched.*no route")


if __name__ == "__main__":
    absltest.main()
