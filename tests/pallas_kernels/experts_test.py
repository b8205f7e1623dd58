"""A mixture of experts compiled for an H100 never waits for the host, and copies few weights."""

import functools
import re

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder.forward import forward
from anchor_jax.models.decoder.strategy import Strategy
from anchor_jax.models.weights import checkpoint
from studies import expert_gradients as study
from tests import deviceless

QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 131072,
}
A_MATRIX = 768 * 2048 * 2  # The bytes of one of an expert's three, in bfloat16.
# Sequences, tokens, bits, devices, and whether it is the gradient of the embeddings.
PROGRAMS = {
    "decoding": (1, 1, None, 1, False),
    "decoding_a_batch": (4, 1, None, 1, False),
    "decoding_at_4_bits": (1, 1, 4, 1, False),
    "prefill": (1, 131072, None, 1, False),
    "prefill_at_8_bits_on_a_mesh": (1, 2048, 8, 2, False),
    "gradient": (1, 1024, None, 1, True),
}


def compiled_for(sequences, length, bits, count, is_gradient):
    """All of the model but its attention, which returns the query."""
    config = LlamaConfig.from_dict(QWEN3_30B)

    def hidden(embeddings, weights, tokens):
        weights = weights | {"embed_tokens.weight": embeddings}
        model = Llama(config, weights, mesh=mesh if count > 1 else None)
        strategy = Strategy(lambda query, *_: (query, None))
        return forward(model, tokens, jnp.full(sequences, length), strategy=strategy).hidden

    gradient = jax.grad(lambda *arguments: hidden(*arguments).astype(jnp.float32).sum())
    with deviceless.gpus("H100", count) as devices:
        mesh = jax.sharding.Mesh(devices, ("model",))
        weights = checkpoint.abstract(config, jnp.bfloat16, mesh, bits)
        whole = jax.NamedSharding(mesh, jax.P())
        tokens = jax.ShapeDtypeStruct((sequences, length), jnp.int32, sharding=whole)
        arguments = (weights.pop("embed_tokens.weight"), weights, tokens)
        return jax.jit(gradient if is_gradient else hidden).lower(*arguments).compile()


def facts(name):
    compiled = compiled_for(*PROGRAMS[name])
    text = compiled.as_text()
    loops = re.findall(r".* while\(.*", text)
    return {
        "conditionals": text.count(" conditional("),
        "loops": len(loops),
        "open_loops": sum("known_trip_count" not in loop for loop in loops),
        "temporaries": compiled.memory_analysis().temp_size_in_bytes,
        # Arrays that hold all 128 experts' matrices of one layer, or all their products.
        "whole_layers": re.findall(r"\w+\[(?:1,)*128,(?:768|2048)(?:,\d+)+\]", text),
    }


def gradient_temporaries():
    """Of all the weights of two layers, by tiles: the mixture's, and a dense model's as large."""
    mixture = QWEN3_30B | {"num_hidden_layers": 2, "vocab_size": 512, "num_attention_heads": 4}
    dense = mixture | {"model_type": "qwen3", "intermediate_size": 128 * 768}
    found = []
    with deviceless.gpus("H100") as (device,):
        for config in map(LlamaConfig.from_dict, (mixture, dense)):
            shapes = study.shapes(config, study.Job(1100, dtype="bfloat16"))
            gradient = functools.partial(study.gradient, config)
            found.append(study.temporaries(deviceless.compile_on(device, gradient, *shapes)))
    return found


@deviceless.needs_compiler
class ExpertsTest(parameterized.TestCase):
    def compile(self, name):
        """The facts of a program, which must not wait for the host."""
        program, _ = deviceless.run_apart(deviceless.HLO_ALONE, facts, name)
        self.assertGreater(program["loops"], 0)  # That over the layers.
        self.assertEqual((program["conditionals"], program["open_loops"]), (0, 0))
        return program

    @parameterized.parameters(name for name in PROGRAMS if name.startswith("decoding"))
    def test_decoding_reads_the_chosen_experts_where_they_lie(self, name):
        program = self.compile(name)
        self.assertEmpty(program["whole_layers"])
        self.assertLess(program["temporaries"], A_MATRIX)

    def test_a_long_prefill_has_room_beside_the_weights_and_the_cache(self):
        self.assertLess(self.compile("prefill")["temporaries"], 4 * 2**30)

    def test_a_quantized_prefill_on_a_mesh_does_not_wait_for_the_host(self):
        self.compile("prefill_at_8_bits_on_a_mesh")

    def test_a_gradient_keeps_no_copy_of_the_weights(self):
        all_experts = 48 * 128 * 3 * A_MATRIX
        self.assertLess(self.compile("gradient")["temporaries"], all_experts / 5)

    def test_the_gradient_of_the_loss_takes_at_most_twice_a_dense_models_memory(self):
        (mixture, dense), _ = deviceless.run_apart(deviceless.HLO_ALONE, gradient_temporaries)
        self.assertLess(mixture, 2 * dense)


if __name__ == "__main__":
    absltest.main()
