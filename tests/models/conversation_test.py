import datetime
import functools
import os
import signal
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest

from anchor_jax.models import Conversation, Llama, Tokenizer, generate
from anchor_jax.models.runtime import generation, prefill
from anchor_jax.models.runtime.answer import Answer
from tests import support

DOCUMENT, FEW = "The tide comes in twice a day. " * 9, {"max_new_tokens": 6}
# As Qwen3's does, it rewrites earlier answers.
FORGETFUL = support.TEMPLATE.replace(
    "m.content", "m.content if m.role == 'user' else m.content[2:]"
)


@functools.cache
def tiny():
    overrides = {"max_position_embeddings": 512}
    return Llama.from_pretrained(support.tiny_folder(), "float32", None, None, overrides)


@functools.cache
def tokenizer(template=support.TEMPLATE):
    with open(f"{support.tiny_folder()}/tokenizer.json", encoding="utf-8") as file:
        return Tokenizer(file.read(), template, {"eos_token": "<|end|>"})


def afresh(messages, template=support.TEMPLATE):
    (new,) = generate(tiny(), [tokenizer(template).encode_chat(messages)], **FEW)
    return tokenizer(template).decode(new)


class ConversationTest(absltest.TestCase):
    def start(self, template=support.TEMPLATE):
        self.ran = []

        def count(done, total):
            self.ran += [total] * (done == total)

        options = {"document": DOCUMENT, "chunk_size": 64, "progress": count}
        return Conversation(tiny(), tokenizer(template), **options)

    def assert_goes_on(self, chat):
        self.assertEqual(chat.ask("And then?", **FEW), afresh(chat.messages[:-1]))

    def test_every_turn_equals_a_fresh_prefill_and_runs_only_what_is_new(self):
        for template in (support.TEMPLATE, FORGETFUL):
            chat = self.start(template)
            for question in ("How often?", "Why?", "Where?"):
                self.assertEqual(chat.ask(question, **FEW), afresh(chat.messages[:-1], template))
            self.assertEqual(sum(DOCUMENT[:31] * 8 in x["content"] for x in chat.messages), 1)
            self.assertGreater(self.ran[0], 300)
            self.assertLess(max(self.ran[1:]), 50)

    def test_forks_and_batches_share_the_document(self):
        chat, questions = self.start(), ["How often?", "Why does it do so?", "How?"]
        alone = [chat.fork().ask(x, **FEW) for x in questions]
        self.assertEqual(chat.ask_each(questions, **FEW), alone)
        self.assertLen(set(alone), 3)
        self.assertEqual((chat.messages, sum(x > 100 for x in self.ran)), ([], 1))
        self.assertEqual(chat.ask(questions[0], **FEW), alone[0])

    def test_an_abandoned_answer_stays_as_far_as_it_came(self):
        chat = self.start()
        pieces = chat.stream("How often?", max_new_tokens=30)
        first = next(pieces)
        self.assertEqual(chat.messages[-1], {"role": "assistant", "content": first})
        self.assert_goes_on(chat)
        self.assertEmpty(list(pieces))

    def test_ctrl_c_in_a_step_loses_no_work(self):
        # A job that a shell starts in the background ignores the signal.
        self.addCleanup(
            signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        for module, name in ((prefill, "prefill_step"), (generation, "decode_step")):
            chat, step, calls = self.start(), getattr(module, name), []

            def interrupted(*arguments, step=step, calls=calls):
                calls.append(step(*arguments))
                if len(calls) == 4:
                    os.kill(os.getpid(), signal.SIGINT)
                return calls[-1]

            with mock.patch.object(module, name, interrupted), self.assertRaises(KeyboardInterrupt):
                chat.ask("How often?", **FEW)
            self.assert_goes_on(chat)
            self.assertLess(self.ran[-1], 64)

    def test_a_refused_question_changes_nothing(self):
        chat = self.start()
        chat.ask("How often?", **FEW)
        for question, options, message in (
            (" ", {}, "the question is empty"),
            ("x" * 300, {}, "more than the model's context of 512; drop earlier turns"),
            ("Why?", {"top_p": 2}, "top_p must be"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                chat.ask(question, **options)
        self.assertLen(chat.messages, 2)
        self.assert_goes_on(chat)
        self.assertLess(self.ran[-1], 50)

    def test_a_saved_cache_keeps_its_date_and_a_changed_model_does_not_reach_it(self):
        dated, path = "{{ strftime_now('%F') }}" + support.TEMPLATE, support.scratch(self) / "cache"
        model = jax.tree.map(jnp.copy, tiny())
        chat = Conversation(model, tokenizer(dated), document=DOCUMENT, chunk_size=64)
        chat._prompts.day = datetime.date(2001, 2, 3)
        chat.prefill()
        model.norm.weight[...] *= 2
        chat.save_cache(path)
        later = self.start(dated)
        later.load_cache(path)
        self.assertEqual(later.prefill(), 0)

    def test_a_special_token_can_be_a_stop_string(self):
        request = generation.Request.checked(tiny(), tokenizer(), stop_strings=["<|start|>", "a"])
        self.assertEqual(request.stop_tokens, [257, 256])

    def test_what_may_start_a_stop_string_is_held_back(self):
        answer, pieces = Answer(tokenizer(), ["ab!"]), []
        for token in tokenizer().encode("xaby€ab!"):
            answer.add(token)
            pieces.append(answer.take(answer.is_stopped))
        self.assertEqual([x for x in pieces if x], ["x", "aby", "€"])


if __name__ == "__main__":
    absltest.main()
