import datetime
import functools
import json
import os
import signal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.models import Conversation, Llama, Tokenizer, generate
from anchor_jax.models.runtime import decoding, generation, prefill
from anchor_jax.models.runtime.answer import Answer
from anchor_jax.models.runtime.request import Request
from tests import support
from tests.models import messages_test, tokenizer_test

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


def saying(*tokens):
    """Makes the model say these, and then end its turn."""
    take, script = generation.Generation._take, iter([*tokens, 257])
    return mock.patch.object(
        generation.Generation, "_take", lambda self, row, *_: take(self, row, next(script), 0.0)
    )


def saved(test, chat, **options):
    path = support.scratch(test) / "cache"
    chat.save_cache(path, **options)
    return safetensors.numpy.load_file(path)


class ConversationTest(parameterized.TestCase):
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

    @parameterized.product(call=["fork", "save", "load", "prefill", "ask_each"], after=[0, 2])
    def test_an_answer_streams_on_through_other_calls(self, call, after):
        chat, path = self.start(), support.scratch(self) / "cache"
        chat.save_cache(path)
        wanted = chat.fork().ask("How often?", max_new_tokens=12)
        pieces = chat.stream("How often?", max_new_tokens=12)
        first = "".join(next(pieces) for _ in range(after))
        self.assertLess(len(first), len(wanted))
        {
            "fork": lambda: self.assert_goes_on(chat.fork()),
            "save": lambda: chat.save_cache(path),
            "load": lambda: chat.load_cache(path),
            "prefill": chat.prefill,
            "ask_each": lambda: chat.ask_each(["When?", "Where?", "How?"], **FEW),
        }[call]()
        self.assertEqual((first + "".join(pieces), chat.messages[-1]["content"]), (wanted, wanted))
        self.assert_goes_on(chat)

    def test_a_tools_result_is_answered(self):
        chat = Conversation(tiny(), tokenizer(messages_test.TOOLS), chunk_size=64)
        with self.assertRaisesRegex(ValueError, "give a question, or end messages with"):
            chat.ask()
        chat.messages += [
            messages_test.user(messages_test.parts(DOCUMENT, "When?")),
            messages_test.assistant(None, tool_calls=messages_test.calls(port="Hull")),
            {"role": "tool", "content": "At noon."},
        ]
        wanted = afresh(chat.messages, messages_test.TOOLS)
        self.assertGreater(chat.prefill(), 300)
        self.assertEqual((chat.ask(**FEW), len(chat.messages)), (wanted, 4))

    @parameterized.parameters(False, True)
    def test_only_a_control_token_that_the_model_wrote_is_one(self, raw):
        words = messages_test.tokenizer(support.TEMPLATE)
        quote, think, result = words.encode("<tool_response>"), 258, 259
        # The last is spelt around a special token, which the text leaves out.
        said = [think, *quote, result, *quote[:4], 256, *quote[4:]]
        chat = Conversation(tiny(), words, document=DOCUMENT, raw=raw, chunk_size=64)
        with saying(*said):
            self.assertEqual(chat.ask("What does it say?"), "<think>" + "<tool_response>" * 3)

        def markup(chat):
            return [x for x in saved(self, chat)["tokens"].tolist() if x >= think]

        self.assertEqual(markup(chat), [think, result])
        self.assertIn(str([think, *quote, result, *quote])[1:-1], str(chat._prefix.tokens))
        answer = chat.messages[1]
        answer["content"] = f"Well: {answer['content']}"
        self.assertEqual(markup(chat.fork()), [think, result])
        stored = json.loads(json.dumps(chat.messages))
        self.assertEqual(messages_test.controls(words.encode_chat(stored))[3:-2], [think, result])
        answer["content"] = answer["content"].replace("<tool_response>", "", 1)
        self.assertEqual(markup(chat), [think])

    def test_plain_text_joins_its_prompt_as_the_tokens_do(self):
        words = tokenizer_test.like_llama_2("{{ messages[0].content }}", fallback=66)
        said = words.encode("a b", special_tokens=False)
        for raw, wanted in ((False, "a b"), (True, " a b")):
            chat = Conversation(tiny(), words, raw=raw)
            with saying(*said):
                self.assertEqual(chat.ask("b:"), wanted)
            self.assertEqual(chat.last.texts, [wanted])
        self.assertEqual(words.decode(saved(self, chat)["tokens"]), "b: a b\n\n")
        for prompt, stop, wanted in (("b:", "!", " a b"), ("b:", " a", ""), ("", "!", "a b")):
            with saying(*said):
                options = {"tokenizer": words, "stop_strings": stop, "details": True}
                self.assertEqual(
                    generate(tiny(), [words.encode(prompt)], **options).texts, [wanted]
                )

    def test_an_answer_ends_where_the_template_ends_a_turn(self):
        words = tokenizer("{% for m in messages %}{{ m.content }}<|start|>{% endfor %}")
        for options, wanted in (({}, "a"), ({"stop_tokens": [257]}, "ab")):
            with saying(64, 256, 65):
                self.assertEqual(Conversation(tiny(), words).ask("?", **options), wanted)

    def test_ctrl_c_in_a_step_loses_no_work(self):
        # A job that a shell starts in the background ignores the signal.
        self.addCleanup(
            signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        for module, name in ((prefill, "prefill_step"), (decoding, "decode_step")):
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

    @pytest.mark.slow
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
        chat._transcript.day = datetime.date(2001, 2, 3)
        chat.prefill()
        model.norm.weight[...] *= 2
        chat.save_cache(path)
        later = self.start(dated)
        later.load_cache(path)
        self.assertEqual(later.prefill(), 0)

    def test_a_special_token_can_be_a_stop_string(self):
        request = Request.checked(tiny(), tokenizer(), stop_strings=["<|start|>", "a"])
        self.assertEqual(request.stop_tokens, [257, 256])

    def test_what_may_start_a_stop_string_is_held_back(self):
        answer, pieces = Answer(tokenizer(), ["ab!"]), []
        for token in tokenizer().encode("xaby€ab!"):
            answer.add(token)
            pieces.append(answer.take(answer.is_stopped))
        self.assertEqual([x for x in pieces if x], ["x", "aby", "€"])


@functools.cache
def sparse():
    overrides = {"max_position_embeddings": 1024}
    config = AnchorConfig(step=2, budget=0.9)
    return Llama.from_pretrained(support.tiny_folder(), "float32", config, None, overrides)


def prose(length, seed):
    return "".join(np.random.default_rng(seed).choice([*"abcdefghijklmnopqrstuvwxyz"], length))


class ErasedTextTest(parameterized.TestCase):
    """A file is the same, bit for bit, as if the erased text had never been there."""

    def start(self, document):
        return Conversation(sparse(), tokenizer(), document=document, chunk_size=256)

    def assert_holds_only(self, document, chat, **options):
        np.testing.assert_equal(saved(self, chat, **options), saved(self, self.start(document)))

    # The erased text shares the document's last group; or its dense end reaches the group before.
    @parameterized.parameters((650, 250, True), (650, 250, False), (770, 20, True))
    def test_a_cleared_turn(self, length, erased, prefill):
        chat = self.start(document := prose(length, 0))
        chat.ask(prose(erased, 1), **FEW)
        # What stays in memory does depend on it.
        clean = saved(self, self.start(document))["keys"]
        self.assertFalse(
            np.allclose(chat._prefix.cache.keys[:, :, : clean.shape[2]], clean, atol=1e-3)
        )
        chat.messages.clear()
        self.assert_holds_only(document, chat, prefill=prefill)

    def test_a_turn_that_others_have_followed(self):
        def file_after(erased):
            chat = self.start(prose(650, 0))
            chat.ask(erased, **FEW)
            chat.messages.clear()
            chat.ask("Why?", **FEW)
            chat.messages[1]["content"] = "So."
            return saved(self, chat.fork())

        np.testing.assert_equal(file_after(prose(250, 1)), file_after(prose(200, 2)))

    @pytest.mark.slow
    def test_the_questions_of_a_batch(self):
        chat = self.start(document := prose(650, 0))
        chat.ask_each([prose(200, 1) + x for x in "ab"], **FEW)
        self.assert_holds_only(document, chat)

    def test_a_last_paragraph_after_loading(self):
        document, path = prose(650, 0), support.scratch(self) / "cache"
        self.start(f"{document}\n\n{prose(200, 1)}").save_cache(path)
        chat = self.start(document)
        chat.load_cache(path)
        self.assert_holds_only(document, chat)

    def test_a_question_whose_prefill_was_interrupted(self):
        def interrupt(done, total):
            if 768 <= done < total:
                raise KeyboardInterrupt

        document = prose(760, 0)
        chat = Conversation(
            sparse(), tokenizer(), document=document, chunk_size=256, progress=interrupt
        )
        with self.assertRaises(KeyboardInterrupt):
            chat.ask(prose(60, 1), **FEW)
        self.assert_holds_only(document, chat, prefill=False)

    @pytest.mark.slow
    def test_what_stays_is_not_computed_again(self):
        chat = self.start(prose(650, 0))
        chat.prefill()
        self.assertEqual(chat.prefill(), 0)
        chat.ask(prose(200, 1), **FEW)
        chat.messages.clear()
        self.assertEqual(chat.prefill(), len(chat._prefix.tokens) - 512)

    def test_no_question_of_a_batch_moves_where_the_others_start(self):
        chat = self.start(prose(650, 0))
        chat.prefill()
        settled = list(chat._prefix.tokens)
        question = prose(200, 1)
        alone = chat.fork().ask(question, **FEW)
        self.assertEqual(chat.ask_each([question], **FEW), [alone])
        self.assertEqual(chat._prefix.tokens, settled)

    def test_longrope_keeps_no_sign_of_a_turn_that_crossed_its_switch(self):
        model = Llama.from_pretrained(support.DATA / "phi3", "float32", None)
        words = tokenizer_test.like_llama_2(fallback=11)
        chats = [Conversation(model, words, document="a b", chunk_size=64) for _ in range(2)]
        chats[0].ask("b " * model.config.rope.switch, max_new_tokens=1)
        chats[0].messages.clear()
        np.testing.assert_equal(*(saved(self, chat) for chat in chats))


if __name__ == "__main__":
    absltest.main()
