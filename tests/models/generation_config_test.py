import json

import pytest
from absl.testing import absltest, parameterized

from anchor_jax.models import Conversation, Llama, Tokenizer, checkpoint_sampling, generate
from anchor_jax.models.runtime import generation_config
from tests import support

GREEDY = {"temperature": 0, "top_p": 1, "top_k": 0, "repetition_penalty": 1}


class CheckpointSamplingTest(parameterized.TestCase):
    def read(self, entries, config=None):
        folder = support.scratch(self)
        (folder / "config.json").write_text(json.dumps(config or {}))
        if entries is not None:
            (folder / "generation_config.json").write_text(json.dumps(entries))
        return checkpoint_sampling(folder)

    def test_every_field_of_transformers_is_known(self):
        import transformers

        fields = vars(transformers.GenerationConfig()).keys()
        self.assertContainsSubset(["top_k", "guidance_scale"], fields)
        self.assertEmpty(fields - generation_config.FIELDS)

    @parameterized.parameters(
        ({"do_sample": True, "temperature": 0.7, "min_p": 0.0}, {"temperature": 0.7, "top_k": 50}),
        ({"do_sample": True, "top_k": None}, {"temperature": 1, "top_k": 50}),
        ({"top_k": 20, "min_p": 0.1, "repetition_penalty": 1.05}, {"repetition_penalty": 1.05}),
        ({"stop_strings": "\n"}, {"stop_strings": ["\n"]}),
        ({"stop_strings": ["a", "b"], "guidance_scale": 1.0}, {"stop_strings": ["a", "b"]}),
        ({"num_beams": 1, "length_penalty": 2.0, "cache_implementation": "hybrid"}, {}),
        ({"max_new_tokens": 2048, "chat_format": "chatml", "forced_eos_token_id": None}, {}),
    )
    def test_honoured_or_harmless(self, entries, changes):
        self.assertEqual(self.read(entries), GREEDY | changes)

    @parameterized.parameters(
        ("forced_eos_token_id", 2),
        ("forced_bos_token_id", 0),
        ("guidance_scale", 1.5),
        ("min_p", 0.1),
        ("num_beams", 4),
        ("num_return_sequences", 2),
        ("max_time", 10.0),
        ("token_healing", True),
        ("encoder_repetition_penalty", 1.2),
        ("exponential_decay_length_penalty", [5, 1.1]),
        ("watermarking_config", {}),
        ("cache_implementation", "quantized"),
        ("suppress_tokens", [0]),
    )
    def test_refused_in_either_file(self, name, value):
        entries = {"do_sample": True, name: value}
        for given in [(entries,), (None, entries)]:
            with self.assertRaisesRegex(ValueError, f"sets {name} to "):
                self.read(*given)

    @parameterized.parameters({"stop_strings": [""]}, {"stop_strings": 3}, {"temperature": "hot"})
    def test_bad_values(self, **entries):
        with self.assertRaisesRegex(ValueError, f"generation config of .*{next(iter(entries))}"):
            self.read({"do_sample": True, **entries})

    def test_config_json_counts_only_with_no_generation_config(self):
        config = {"repetition_penalty": 1.2, "text_config": {"do_sample": True, "top_k": 5}}
        changes = {"repetition_penalty": 1.2, "temperature": 1, "top_k": 5}
        self.assertEqual(self.read(None, config), GREEDY | changes)
        self.assertEqual(self.read({}, config), GREEDY)

    @pytest.mark.slow
    def test_stop_strings_end_an_answer(self):
        model = Llama.from_pretrained(support.tiny_folder(), "float32", None)
        tokenizer = Tokenizer.from_pretrained(support.tiny_folder())
        whole = Conversation(model, tokenizer).ask("Why?", max_new_tokens=16)
        stop = next(x for x in whole[1:] if x.isascii() and x != whole[0])
        settings = self.read({"stop_strings": [stop]}) | {"max_new_tokens": 16}
        want, prompt = whole.partition(stop)[0], tokenizer.encode_prompt("Why?")
        self.assertEqual(Conversation(model, tokenizer).ask("Why?", **settings), want)
        done = generate(model, [prompt], tokenizer=tokenizer, details=True, **settings)
        self.assertEqual((done.texts, done.reasons), ([want], ["stop_string"]))

        folder = support.write_checkpoint(support.scratch(self))
        (folder / "generation_config.json").write_text(json.dumps({"stop_strings": [stop]}))
        flags = ("--model", folder, "--dense", "--dtype=float32", "--max-new-tokens=16")
        found = support.command_json("generate", "Why?", *flags, "--checkpoint-sampling")
        self.assertEqual((found["text"], found["reason"]), (want, "stop_string"))


if __name__ == "__main__":
    absltest.main()
