import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.models import Conversation, Llama, Tokenizer, generate, stream, warm_up
from anchor_jax.models.runtime import batch_plan, batching, decoding
from anchor_jax.models.runtime.request import Request
from anchor_jax.system import memory
from tests import support
from tests.models import generation_test

GIB = 2**30


def prompts_of(*lengths):
    return [support.random_tokens(n, seed=seed).tolist() for seed, n in enumerate(lengths)]


@functools.cache
def tokenizer():
    return Tokenizer.from_pretrained(support.tiny_folder())


@functools.cache
def sparse():
    """Groups of one block, so that a prompt of 600 tokens has sparse rows before its last block."""
    config, overrides = AnchorConfig(budget=0.05, step=1), {"max_position_embeddings": 1024}
    return Llama.from_pretrained(support.tiny_folder(), "float32", config, None, overrides)


class AloneTest(parameterized.TestCase):
    def assert_as_alone(self, model, prompts, **options):
        options |= {"tokenizer": tokenizer(), "details": True}
        together = generate(model, prompts, **options)
        alone = [generate(model, [prompt], **options) for prompt in prompts]
        for name in ("tokens", "reasons", "texts"):
            self.assertEqual(getattr(together, name), [getattr(x, name)[0] for x in alone])
        for logprobs, lone in zip(together.logprobs, alone, strict=True):
            np.testing.assert_allclose(logprobs, lone.logprobs[0], atol=1e-4)
        return together

    @parameterized.parameters(
        {}, {"temperature": 1.0, "top_k": 20, "seed": 5, "repetition_penalty": 1.5}
    )
    @pytest.mark.slow
    def test_as_sequences_end_and_their_batch_shrinks(self, **sampling):
        # The context is 40, so the long prompts end early, and the others go on in a batch of 4.
        prompts = prompts_of(3, 38, 31, 1, 40, 35, 9, 36)
        keep_only = decoding.Decoding.keep_only
        with mock.patch.object(
            decoding.Decoding, "keep_only", autospec=True, side_effect=keep_only
        ) as shrinks:
            done = self.assert_as_alone(
                generation_test.tiny(), prompts, max_new_tokens=30, stop_tokens=(), **sampling
            )
        shrinks.assert_called_once()
        self.assertEqual(set(done.reasons), {"context", "max_new_tokens"})

    def test_with_stops(self):
        model, prompts = generation_test.tiny(), prompts_of(3, 12, 7, 1)
        free = generate(model, prompts, max_new_tokens=12, tokenizer=tokenizer(), details=True)
        stops = {"stop_tokens": free.tokens[0][2:3]}
        stops["stop_strings"] = next(x for x in free.texts[1][1:] if x.isascii())
        done = self.assert_as_alone(model, prompts, max_new_tokens=12, **stops)
        self.assertContainsSubset(["stop_token", "stop_string"], done.reasons)

    @pytest.mark.slow
    def test_sparse_prompts_beside_short_ones(self):
        done = self.assert_as_alone(sparse(), prompts_of(250, 700, 200, 600), max_new_tokens=4)
        dense = sparse().with_attention(None)
        exact = generate(dense, prompts_of(250, 700)[1:], max_new_tokens=1, details=True)
        self.assertGreater(abs(done.logprobs[1][0] - exact.logprobs[0][0]), 1e-3)

    @pytest.mark.slow
    def test_on_both_sides_of_longropes_switch(self):
        model = Llama.from_pretrained(support.DATA / "phi3", "float32", None)
        switch, size = model.config.rope.switch, model.config.vocab_size
        prompts = [np.array(x) % size for x in prompts_of(switch + 2, switch + 1, switch - 1, 3, 2)]
        options = {"max_new_tokens": 4, "stop_tokens": ()}
        self.assertEqual(
            generate(model, prompts, **options),
            [generate(model, [prompt], **options)[0] for prompt in prompts],
        )

    def test_repeats_draw_anew_and_stream_agrees(self):
        model, (first, second) = generation_test.tiny(), prompts_of(9, 5)
        prompts, options = [first, second, first, first], {"max_new_tokens": 8, "temperature": 2.0}
        answers = generate(model, prompts, **options)
        self.assertEqual(answers[:1], generate(model, [first], **options))
        self.assertLen({*map(tuple, answers)}, 4)
        steps = stream(model, prompts, **options)
        list(steps)
        self.assertEqual(steps.tokens, answers)

    def test_seeds_and_a_start_that_is_prefilled_once(self):
        model, (start, *ends) = generation_test.tiny(), prompts_of(20, 3, 9, 5)
        prompts = [*(start + end for end in ends), start[:7] + ends[0]]
        options, ran = {"max_new_tokens": 5, "temperature": 1.0}, []
        batches = batching.completions(
            model,
            prompts,
            Request.checked(model, None, **options),
            seeds=[7, 8, 2**32 - 1, 7],
            start=start,
            progress=lambda done, total: ran.append(done),
        )
        alone = [
            generate(model, [prompt], seed=seed, **options)[0]
            for prompt, seed in zip(prompts, [7, 8, 2**32 - 1, 7], strict=True)
        ]
        self.assertEqual([done.tokens for done in batching.in_order(batches)], alone)
        self.assertEqual(ran, [20])

    def test_only_prompts_of_one_length_have_a_cache(self):
        options = {"max_new_tokens": 2, "stop_tokens": (), "details": True}
        even = generate(generation_test.tiny(), prompts_of(5, 5, 5, 5), **options)
        self.assertEqual(even.cache.lengths.tolist(), [7] * 4)
        ragged = generate(generation_test.tiny(), prompts_of(5, 6), **options)
        with self.assertRaisesRegex(ValueError, "no one cache; use stream"):
            _ = ragged.cache

    @parameterized.parameters(
        ([], ValueError, "a prompt must be a list of ids, not empty"),
        ("text", ValueError, "a prompt must be a list of ids"),
        ([0.5], TypeError, "tokens must be integers"),
        ([260], ValueError, "tokens must be from 0 to 259"),
        ([1] * 41, ValueError, "41 tokens are more than the model's context"),
    )
    def test_a_bad_prompt_is_named(self, bad, kind, message):
        for call in (generate, stream):
            with self.assertRaisesRegex(kind, f"prompt 1: {message}"):
                call(generation_test.tiny(), [[1, 2], bad])


class PlanTest(absltest.TestCase):
    def plan(self, lengths, free_bytes):
        model = Llama.from_pretrained(support.tiny_folder())
        with mock.patch.object(memory, "free_bytes", lambda device: free_bytes):
            return list(batch_plan.batches(model, lengths, 10, None))

    def test_like_goes_with_like(self):
        batches = self.plan([30] * 35 + [3000, 200, 2000] + [30] * 35, GIB)
        shapes = [(len(x.members), x.size, x.capacity) for x in batches]
        self.assertEqual(shapes, [(2, 4, 3072), (64, 64, 256), (7, 16, 64)])
        self.assertCountEqual([index for x in batches for index in x.members], range(73))

    def test_a_batch_fits_the_free_memory(self):
        slot_bytes = 2 * 2 * 4096 * 4 * 8 * 4  # Keys and values, of 2 layers and 4 heads of 8.
        for free_bytes, size in ((GIB, 64), (GIB // 8, 16), (GIB // 24, 4), (0, 1)):
            self.assertEqual({x.size for x in self.plan([4000] * 64, free_bytes)}, {size})
            self.assertLessEqual(size * slot_bytes, max(free_bytes, slot_bytes))

    def test_a_containers_limit_counts(self):
        folder, device = support.scratch(self), jax.devices("cpu")[0]
        self.enter_context(mock.patch.object(memory, "_CGROUP", folder))
        (folder / "memory.current").write_text("9000\n")
        (folder / "memory.stat").write_text("active_file 7\ninactive_file 600\n")
        (folder / "memory.max").write_text("max\n")
        self.assertGreater(memory.free_bytes(device), 10**6)
        (folder / "memory.max").write_text("10000\n")
        self.assertEqual(memory.free_bytes(device), 1600 // jax.local_device_count("cpu"))


class WarmUpTest(absltest.TestCase):
    def own_model(self, model):
        """Whose shapes no other test has compiled, and whose reserved capacity reaches none."""
        other = jax.tree.map(jnp.copy, model)
        other.warm_up_test = self.id()
        return other

    @pytest.mark.slow
    def test_twenty_questions_compile_nothing(self):
        model, reports = self.own_model(sparse()), []
        warm_up(model, 500, 8, progress=lambda *report: reports.append(report))
        total = reports[0][1]
        self.assertEqual(reports, [(done, total) for done in range(total + 1)])
        # Neither undoes the first.
        warm_up(model, 40, 8, progress=False)
        warm_up(model.with_attention(None), 8, 8, progress=False)

        path, answers = support.scratch(self) / "cache", []
        stored = Conversation(model, tokenizer(), document="tide " * 56)
        stored.save_cache(path)  # Hashing the weights compiles their slices, and is no question.
        prompts = prompts_of(1, 17, 64, 65, 128, 129, 240, 257, 500)
        with support.compiles() as compiles:
            for seed, prompt in enumerate(prompts):
                options = {"max_new_tokens": 8, "temperature": seed % 2, "seed": seed}
                answers.append(generate(model, [prompt], **options))
            for document, lengths in ((None, (1, 70, 190, 5)), ("tide " * 4, (2, 300, 9))):
                chat = Conversation(model, tokenizer(), document=document)
                chat.prefill()
                for length in lengths:
                    chat.ask("?" * length, max_new_tokens=3, temperature=0.7, top_p=0.9)
            stored.load_cache(path)
            for length in (3, 50, 110, 190):
                stored.fork().ask("?" * length, max_new_tokens=8)
        self.assertEmpty(compiles)

        # The reserved capacity changes no answer.
        self.assertEqual(answers[6], generate(sparse(), prompts[6:7], max_new_tokens=8))

    @pytest.mark.slow
    def test_batches_in_chunks_compile_nothing(self):
        model = self.own_model(generation_test.tiny())
        with mock.patch.object(batch_plan, "BATCH_SIZES", (1, 4, 16)):
            warm_up(model, 39, 30, chunk_size=16, batches=True, progress=False)
            chat = Conversation(model, tokenizer(), document="tide", chunk_size=16)
            with support.compiles() as compiles:
                for lengths in ((39, 2, 36, 38, 16, 37), (3, 20), (30,)):
                    generate(model, prompts_of(*lengths), max_new_tokens=30, chunk_size=16)
                chat.ask_each(["Why?", "How often?"], max_new_tokens=4, temperature=1.0)
        self.assertEmpty(compiles)

    def test_refuses_a_prompt_past_the_context(self):
        with self.assertRaisesRegex(ValueError, "41 tokens are more than the model's context"):
            warm_up(generation_test.tiny(), 41)


if __name__ == "__main__":
    absltest.main()
