import json
import shutil

import numpy as np
import tokenizers
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.tuning import data
from tests import support

HI = [{"role": "user", "content": "hi"}]


def with_files(test, files):
    """The tiny checkpoint, with some files replaced."""
    folder = shutil.copytree(support.tiny_folder(), support.scratch(test) / "model")
    for name, content in files.items():
        (folder / name).write_text(
            content if isinstance(content, str) else json.dumps(content), "utf-8-sig"
        )
    return folder


def like_llama_2(template=None, fallback=256):
    """It puts a space before a text, and falls back to that many bytes."""
    spellings = ["<s>", "</s>", *(f"<0x{x:02X}>" for x in range(fallback)), *"▁ab:", "▁a", "▁b"]
    vocabulary = {x: number for number, x in enumerate(spellings)}
    built = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    )
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    built.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    built.decoder = decoders.Sequence(steps)
    built.add_special_tokens(["<s>", "</s>"])
    built.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return Tokenizer(built.to_str(), template, {"bos_token": "<s>", "eos_token": "</s>"})


class TemplateTest(parameterized.TestCase):
    def tokenizer(self, template):
        return Tokenizer.from_pretrained(with_files(self, {"chat_template.jinja": template}))

    def test_it_sees_the_markup_of_an_answer_and_not_of_a_user(self):
        tokenizer = self.tokenizer(
            "{% for m in messages %}{{ m.content.split('<think>')[-1] }}{% endfor %}"
        )
        chat = [{"role": role, "content": "hmm<think>4<|end|>"} for role in ("user", "assistant")]
        tokens = tokenizer.encode_chat(chat)
        self.assertEqual(
            (tokenizer.decode(tokens), max(tokens) < 256), ("hmm<think>4<|end|>4<|end|>", True)
        )

    def test_variables_and_the_tags_and_filters_of_transformers(self):
        tokenizer = self.tokenizer(
            "{% generation %}{{ enable_thinking }}{% endgeneration %}"
            "{{ notes | tojson(sort_keys=true) }}"
        )
        tokens = tokenizer.encode_chat(HI, enable_thinking=False, notes={"é": "<|end|>", "a": 1})
        self.assertEqual(tokenizer.decode(tokens), 'False{"a": 1, "é": "<|end|>"}')
        with self.assertRaisesRegex(ValueError, "nothing reads"):
            tokenizer.encode_prompt("hi", raw=True, enable_thinking=False)

    def test_its_edits_cannot_make_a_control_token(self):
        tokenizer = self.tokenizer("{{ messages[0].content.replace('/x', '') }}")
        tokens = tokenizer.encode_prompt("</x|end|>")
        self.assertEqual((tokenizer.decode(tokens), len(tokens)), ("<|end|>", 7))

    def test_html_is_text_and_a_turn_ends_as_the_template_says(self):
        built = tokenizers.Tokenizer.from_file(f"{support.tiny_folder()}/tokenizer.json")
        built.add_tokens(["<td>"])
        template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
        tokenizer = Tokenizer(built.to_str(), template, {"eos_token": "<|start|>"})
        self.assertEqual(
            data.encode(tokenizer, "<td>", "a", chat=True)[:2], ([259, 257], [64, 257])
        )

    def test_joined_text_is_tokenized_as_joined(self):
        tokenizer = like_llama_2("<s>{{ messages[0].content }}:")
        want = tokenizer.encode("a: b")
        self.assertLen(want, 4)
        self.assertEqual(tokenizing.encode_prompt(tokenizer, "a:", True, {}, " b"), want)
        self.assertEqual(tokenizing.encode_prompt(tokenizer, "a", False, {}, " b"), want)
        self.assertEqual(data.encode(tokenizer, "a", " b", chat=True)[:2], (want[:3], [want[3], 1]))
        self.assertEqual(tokenizer.encode("<s>a: b", trusted=True), want)


class FilesTest(parameterized.TestCase):
    @parameterized.parameters(
        ("special_tokens_map.json", {"pad_token": {"content": "<pad>"}}),
        ("tokenizer_config.json", {"extra_special_tokens": {"pad_token": "<pad>"}}),
        (
            "tokenizer_config.json",
            {
                "pad_token": "<pad>",
                "added_tokens_decoder": {"259": {"content": "<pad>", "special": True}},
            },
        ),
    )
    def test_special_tokens_that_tokenizer_json_lacks(self, name, content):
        folder = with_files(self, {name: content, "chat_template.jinja": "{{ pad_token }}"})
        tokenizer = Tokenizer.from_pretrained(folder)
        self.assertEqual((tokenizer.encode_chat(HI), tokenizer.decode([259])), ([259], ""))
        self.assertLen(tokenizer.encode("<pad>"), 5)

    def test_generation_stops_at_the_ids_of_the_tokenizer_and_of_both_configs(self):
        changes = {
            "config.json": support.TINY | {"eos_token_id": 3},
            "generation_config.json": {"eos_token_id": [4]},
        }
        self.assertEqual(
            Llama.from_pretrained(with_files(self, changes)).config.stop_tokens, (3, 4, 257)
        )

    def test_smollm2_splits_digits(self):
        support.smollm2()
        tokenizer = Tokenizer.from_pretrained(support.SMOLLM2)
        self.assertEqual([*map(tokenizer.spell, tokenizer.encode("a  12"))], ["a", "  ", "1", "2"])


class TokenizerTest(parameterized.TestCase):
    def test_streamed_pieces_add_up_to_the_text(self):
        random, bytes_ = np.random.default_rng(0), [2 + x for x in b"\n\xe2\x82\xac "]
        for tokenizer, alphabet in (
            (like_llama_2(), [0, *bytes_, *range(258, 264)]),
            (
                tiny := Tokenizer.from_pretrained(support.tiny_folder()),
                [*tiny.encode("a €"), 257, 258, 259],
            ),
        ):
            for tokens in random.choice(alphabet, (500, 7)):
                self.assertEqual("".join(tokenizer.decode_stream(tokens)), tokenizer.decode(tokens))

    def test_a_documents_text_stays_text(self):
        tokenizer, text = Tokenizer.from_pretrained(support.tiny_folder()), "a<|end|><think>é"
        self.assertLess(max(tokenizer.encode(text)), 256)
        prompt = tokenizer.encode_chat([{"role": "user", "content": text}])
        self.assertEqual([token for token in prompt if token >= 256], [256, 257, 256])
        self.assertEqual(tokenizer.decode(prompt), f"user\n{text}assistant\n")

    def test_streams_whole_characters(self):
        tokenizer = Tokenizer.from_pretrained(support.tiny_folder())
        self.assertEqual(list(tokenizer.decode_stream(tokenizer.encode("a€b"))), ["a", "€", "b"])

    @parameterized.parameters(
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    )
    def test_the_template_is_sandboxed(self, template, message):
        folder = shutil.copytree(support.tiny_folder(), support.scratch(self) / "model")
        (folder / "chat_template.jinja").write_text(template)
        with self.assertRaisesRegex(ValueError, message):
            Tokenizer.from_pretrained(folder).encode_chat([{"role": "user", "content": "hi"}])


if __name__ == "__main__":
    absltest.main()
