import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax.models import (
    KVCache,
    Llama,
    Tokenizer,
    generate,
    score,
    stream,
)
from anchor_jax.models.runtime.sampling import Sampling, sample
from tests import support

PROMPT = support.random_tokens(1, 20)


@functools.cache
def tiny():
    overrides = {"max_position_embeddings": 40}
    return Llama.from_pretrained(support.tiny_folder(), "float32", None, None, overrides)


class GenerationTest(parameterized.TestCase):
    def test_greedy_follows_the_logits_until_the_context_is_full(self):
        (new,) = generate(tiny(), PROMPT, stop_tokens=())
        self.assertLen(new, 21)
        logits = tiny()([[*PROMPT[0], *new[:-1]]])
        self.assertEqual(logits[0, 19:].argmax(-1).tolist(), new)

    @pytest.mark.slow
    def test_each_sequence_of_a_batch_stops_by_itself(self):
        first, second = (generate(tiny(), x, max_new_tokens=8)[0] for x in (PROMPT, PROMPT[:, 9:]))
        stop = next(token for token in first[2:] if token not in first[:2] + second)
        options = {"mask": [[1] * 20, [0] * 9 + [1] * 11], "stop_tokens": [stop]}
        both = generate(tiny(), PROMPT.repeat(2, 0), max_new_tokens=8, **options)
        self.assertEqual(both, [first[: first.index(stop)], second])

    def test_from_a_cached_prefix(self):
        _, cache = tiny().prefill(PROMPT[:, :13])
        steps = stream(tiny(), PROMPT[:, 13:], cache=cache, max_new_tokens=5)
        self.assertEqual(
            [[token for (token,) in steps]], generate(tiny(), PROMPT, max_new_tokens=5)
        )

    def test_a_new_setting_compiles_nothing(self):
        generate(tiny(), PROMPT, max_new_tokens=3, stop_tokens=())
        with support.compiles() as compiles:
            for settings in (
                {"top_k": 3, "repetition_penalty": 1.1},
                {"temperature": 1, "top_p": 0.5, "seed": 3},
            ):
                generate(tiny(), PROMPT, max_new_tokens=3, stop_tokens=(), **settings)
        self.assertEmpty(compiles)

    def test_a_seed_fixes_the_sample(self):
        runs = [generate(tiny(), PROMPT, temperature=1.0, seed=seed) for seed in (1, 1, 2)]
        self.assertEqual(runs[0], runs[1])
        self.assertNotEqual(runs[0], runs[2])

    @parameterized.parameters(
        (1.0, 1.0, [0.1, 0.5, 0.15, 0.25]),
        (1.0, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (0.5, 1.0, np.square([0.1, 0.5, 0.15, 0.25]) / 0.345),
        (1e-40, 0.7, [0, 1, 0, 0]),
        (1.0, 1.0, [0, 5 / 9, 1 / 6, 5 / 18], 3),
        (1.0, 0.8, [0, 2 / 3, 0, 1 / 3], 3),  # Of the three, the first two have 0.83.
        (1.0, 1.0, [0.1, 0.5, 0.15, 0.25], 99),
        (1.0, 1.0, np.array([0.1, 0.25, 0.15, 0.25]) / 0.75, None, 2.0),
    )
    def test_sampling_frequencies(self, temperature, top_p, want, *more):
        logits = np.tile(np.log([0.1, 0.5, 0.15, 0.25]), (20000, 1))
        seen = np.tile([False, True, False, False], (20000, 1))
        chosen, _ = sample(logits, Sampling.checked(temperature, top_p, *more), 0, seen)
        np.testing.assert_allclose(np.bincount(chosen, minlength=4) / 20000, want, atol=0.012)

    @parameterized.parameters(
        ("temperature", -1),
        ("top_p", 0),
        ("top_k", 1.5),
        ("repetition_penalty", 0),
        ("max_new_tokens", 0),
    )
    def test_refuses(self, name, value):
        with self.assertRaisesRegex(ValueError, f"{name} must be"):
            stream(tiny(), PROMPT, **{name: value})

    def test_logits_that_are_not_finite_are_an_error(self):
        broken = jax.tree.map(lambda x: x * np.nan, tiny())
        with self.assertRaisesRegex(FloatingPointError, "not finite"):
            generate(broken, PROMPT)


class DetailsTest(absltest.TestCase):
    def test_logprobs_reasons_and_the_cache(self):
        done = generate(tiny(), PROMPT, max_new_tokens=5, temperature=0.5, details=True)
        whole = [*PROMPT[0], *done.tokens[0]]
        logits = tiny()([[*whole, 7]])[0]
        want = jax.nn.log_softmax(logits)[np.arange(19, 24), np.array(whole[20:])]
        np.testing.assert_allclose(done.logprobs[0], want, atol=1e-5)
        self.assertEqual(done.reasons, ["max_new_tokens"])
        np.testing.assert_allclose(
            tiny().prefill([[7]], cache=done.cache)[0][0], logits[-1], atol=1e-5
        )
        self.assertEqual(
            generate(tiny(), PROMPT, stop_tokens=(), details=True).reasons, ["context"]
        )

    def test_stop_strings_add_to_the_stop_tokens(self):
        options = {"tokenizer": Tokenizer.from_pretrained(support.tiny_folder()), "details": True}
        free = generate(tiny(), PROMPT, **options)
        (text,), (tokens,) = free.texts, free.tokens
        stop = next(x for x in text[3:] if x.isascii() and x not in text[:3])
        cut = generate(tiny(), PROMPT, stop_strings=["never", stop], **options)
        self.assertEqual((cut.texts, cut.reasons), ([text[: text.index(stop)]], ["stop_string"]))
        early = generate(tiny(), PROMPT, stop_strings=stop, stop_tokens=tokens[1:2], **options)
        self.assertEqual(early.reasons, ["stop_token"])
        with self.assertRaisesRegex(ValueError, "give tokenizer="):
            generate(tiny(), PROMPT, stop_strings="a")

    def test_the_penalty_covers_the_prompt_and_the_answer(self):
        (new,) = generate(tiny(), PROMPT, repetition_penalty=1e6, stop_tokens=())
        self.assertLen(set(new) - set(PROMPT[0].tolist()), 21)

    def test_scores_are_those_of_the_whole_logits(self):
        prompt, greedy = PROMPT[0].tolist(), generate(tiny(), PROMPT, max_new_tokens=3)[0]
        continuations = [[5, 6, 7, 8, 9], greedy, [], [5]]
        found = score(tiny(), prompt, continuations, chunk_size=8)
        self.assertEqual([x.is_greedy for x in found], [False, True, True, False])
        logits = jax.nn.log_softmax(tiny()([[*prompt, 5, 6, 7, 8]])[0, 19:])
        np.testing.assert_allclose(
            found[0].logprobs, logits[np.arange(5), np.arange(5, 10)], atol=1e-5
        )
        np.testing.assert_allclose(found[3].logprobs, found[0].logprobs[:1], atol=1e-5)


class CacheFileTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.path, self.cache = support.scratch(self) / "cache", tiny().prefill(PROMPT)[1]

    def test_cut_saved_and_loaded(self):
        self.cache.truncate(13).save(self.path, tiny())
        loaded = KVCache.load(self.path, tiny())
        self.assertEqual(loaded.capacity, 13)
        got, want = tiny().prefill(PROMPT[:, 13:], cache=loaded), tiny().prefill(PROMPT)
        np.testing.assert_allclose(got[0], want[0], atol=1e-5)
        with self.assertRaisesRegex(ValueError, r"from 0 to the cache's, \[20\]"):
            self.cache.truncate(21)

    def test_version_1_loads(self):
        model = Llama.from_pretrained(support.DATA / "phi3", "float32", None)
        cache = KVCache.load(support.DATA / "cache_v1.safetensors", model)
        np.testing.assert_allclose(
            model.prefill([[4]], cache=cache)[0], model.prefill([[1, 2, 3, 4]])[0], atol=1e-5
        )

    def test_another_model_is_refused(self):
        self.cache.save(self.path, tiny())
        flipped = jax.tree.map(jnp.copy, tiny())
        flipped.norm.weight[:2] *= -1
        load = functools.partial(Llama.from_pretrained, support.tiny_folder())
        for name, other in {
            "weights": flipped,
            "config": load("float32", None, None, {"rope_theta": 5.0}),
            "attention": load("float32"),
            "dtype": load("bfloat16", None),
        }.items():
            with self.assertRaisesRegex(ValueError, f"differs in its {name}"):
                KVCache.load(self.path, other)

    def test_a_damaged_file_is_refused_and_another_file_is_not_overwritten(self):
        self.cache.save(self.path, tiny())
        data = self.path.read_bytes()
        for damaged, message in ((data[:-9] + b"\1" * 9, "is damaged"), (data[:-9], "is cut off")):
            self.path.write_bytes(damaged)
            with self.assertRaisesRegex(ValueError, message):
                KVCache.load(self.path, tiny())
        self.path.write_text("my notes")
        with self.assertRaisesRegex(ValueError, "not a cache"):
            self.cache.save(self.path, tiny())
        self.assertEqual(self.path.read_text(), "my notes")


class SmolLM2Test(absltest.TestCase):
    """Against transformers, on the real checkpoint."""

    golden = json.loads((support.DATA / "smollm2.json").read_text())

    @pytest.mark.slow
    def test_logits(self):
        model, golden = support.smollm2(), np.load(support.DATA / "smollm2.npz")
        tokens = Tokenizer.from_pretrained(support.SMOLLM2).encode(self.golden["text"])
        self.assertEqual(tokens, golden["tokens"].tolist())
        np.testing.assert_allclose(model([tokens])[0, ::25, ::192], golden["logits"], atol=1e-3)

    @pytest.mark.slow
    def test_chat_and_greedy_generation(self):
        model = support.smollm2()
        prompt = Tokenizer.from_pretrained(support.SMOLLM2).encode_chat(self.golden["messages"])
        self.assertEqual(prompt, self.golden["prompt"])
        want = [token for token in self.golden["answer"] if token not in model.config.stop_tokens]
        self.assertEqual(generate(model, [prompt], max_new_tokens=40), [want])


if __name__ == "__main__":
    absltest.main()
