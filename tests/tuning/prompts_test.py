"""A tuned folder is prompted as it was taught."""

import contextlib
import io
import json
import shutil
import sys
from unittest import mock

import pytest
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.hub import Source
from anchor_jax.models.runtime.llama import read_config
from anchor_jax.models.runtime.prefix import Prefix
from anchor_jax.tuning import data
from tests import support

# It ends a turn with a token that neither config lists, as those of base models do.
TEMPLATE = (
    "{{ strftime_now('%y') }}{{ tone }}{% for m in messages %}{{ m.content }}<|start|>{% endfor %}"
)
RECORD = {"prompt": "é 3 is ", "completion": "aa"}


class FormatTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        home = support.scratch(self)
        self.base = shutil.copytree(support.tiny_folder(), home / "base")
        (self.base / "chat_template.jinja").write_text(TEMPLATE)
        self.train, self.out = home / "train.jsonl", home / "out"

    def tune(self, record, *flags):
        self.train.write_text(f"{json.dumps(record)}\n" * 4)
        places = ("--model", self.base, "--train", self.train, "--out", self.out)
        return support.command("tune", *places, "--steps=1", *flags)

    def prompt_of(self, *words, line=""):
        """The tokens that a command gives the tuned model."""
        stop = mock.patch.object(Prefix, "generate", side_effect=ValueError("far enough"))
        with stop as generate, mock.patch.object(sys, "stdin", io.StringIO(line)):
            support.command(*words, "--model", self.out)
        return generate.call_args.args[0]

    def test_plain_text_stays_plain(self):
        self.assertEqual(self.tune(RECORD)[0], 0)
        base, text = Tokenizer.from_pretrained(self.base), RECORD["prompt"]
        taught = data.encode(base, **RECORD).prompt
        self.assertEqual(self.prompt_of("generate", text), taught)
        self.assertEqual(self.prompt_of("chat", line=f"{text}\r\n"), taught)
        self.assertEqual(Tokenizer.from_pretrained(self.out).encode_prompt(text), taught)
        self.assertEqual(self.prompt_of("generate", text, "--chat"), base.encode_prompt(text))

        # A folder with no record of its format gets one from the same command.
        shutil.copy(self.base / "tokenizer_config.json", self.out)
        self.assertEqual(self.prompt_of("generate", text), base.encode_prompt(text))
        self.assertIn("has had all its steps", self.tune(RECORD)[2])
        self.assertEqual(self.prompt_of("generate", text), taught)

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_a_chat_keeps_its_variables_its_date_and_its_end(self, has_generation_config):
        if has_generation_config:
            (self.base / "generation_config.json").write_text('{"eos_token_id": 5, "top_k": 3}')
        record, flags = RECORD | {"prompt": "é 3"}, ("--chat", '--template-variables={"tone": "x"}')
        self.assertEqual(self.tune(record, *flags)[0], 0)
        base = Tokenizer.from_pretrained(self.base)
        taught = data.encode(base, **record, chat=True, variables={"tone": "x"})
        self.assertEqual((base.decode(taught.prompt), taught.completion[-1]), ("25xé 3", 256))
        self.assertEqual(self.prompt_of("generate", "é 3"), taught.prompt)
        self.assertEqual(self.prompt_of("chat", line="é 3\n"), taught.prompt)
        tuned = Tokenizer.from_pretrained(self.out)
        self.assertEqual(tuned.encode_prompt("é 3"), taught.prompt)
        self.assertEqual(tuned.decode(tuned.encode_prompt("é 3", tone="y")), "25yé 3")
        self.assertEqual(
            Llama.from_pretrained(self.out).config.stop_tokens,
            (5, 256, 257) if has_generation_config else (256, 257),
        )
        self.assertIn("has had all its steps", self.tune(record, *flags)[2])

    def test_a_completions_markup_is_taught_as_its_token(self):
        tokenizer = Tokenizer.from_pretrained(self.base)
        prompt, completion, *_ = data.encode(tokenizer, "<think>", "<think>a", chat=True)
        self.assertEqual((258 in prompt, completion), (False, [258, 64, 256]))

    def test_a_text_beside_a_whole_pair_is_named_and_not_read(self):
        path = support.scratch(self) / "records.jsonl"
        path.write_text(json.dumps({"prompt": "a", "completion": "b", "text": "ab"}))
        tokenizer = Tokenizer.from_pretrained(self.base)
        with contextlib.redirect_stderr(io.StringIO()) as err:
            found = data.read(path, tokenizer, read_config(Source.of(self.base), None), chat=False)
        self.assertEqual(found, [data.encode(tokenizer, "a", "b")])
        self.assertIn("not read: ['text']", err.getvalue())

    @parameterized.parameters("Choices", "CHOICES ", "choice", "choises")
    def test_misspelt_choices_are_refused(self, name):
        status, _, err = self.tune(RECORD | {name: ["a", "b"]})
        self.assertEqual((status, self.out.exists()), (1, False))
        self.assertIn(f"line 1: the field '{name}' is not read; name it 'choices'", err)

    def test_any_other_field_is_named(self):
        self.train.write_text(json.dumps(RECORD | {"system": "Be brief.", "id": 7}))
        given = (Tokenizer.from_pretrained(self.base), read_config(Source.of(self.base), None))
        with mock.patch.object(sys, "stderr", io.StringIO()) as err:
            self.assertLen(data.read(self.train, *given, chat=False), 1)
        self.assertIn("fields that are not read: ['id', 'system']", err.getvalue())

    def test_flags_and_formats_that_cannot_be_honoured_are_refused(self):
        self.assertIn("give --chat too", self.tune(RECORD, '--template-variables={"a": 1}')[2])
        self.assertIn("does not go with", support.command("generate", "?", "--raw", "--chat")[2])
        (self.base / "tokenizer_config.json").write_text('{"anchor_jax": {"format": 2}}')
        with self.assertRaisesRegex(ValueError, "anchor_jax must have format 1"):
            Tokenizer.from_pretrained(self.base)


if __name__ == "__main__":
    absltest.main()
