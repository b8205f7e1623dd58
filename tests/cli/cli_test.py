import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import safetensors.numpy
from absl.testing import absltest, parameterized

from anchor_jax.backends import trial
from anchor_jax.evaluation import jobs
from anchor_jax.models import Tokenizer
from anchor_jax.system import files, processes, terminal
from anchor_jax.testing import selftest
from tests import support

TEXT = "Première ligne — 1.\nSecond\x0f line.\n"


class FilesTest(parameterized.TestCase):
    @parameterized.product(
        encoding=["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"],
        ending=["\n", "\r\n", "\r"],
    )
    def test_text_reads_the_same_however_it_was_saved(self, encoding, ending):
        path = support.scratch(self) / "text"
        path.write_bytes(TEXT.replace("\n", ending).encode(encoding))
        self.assertEqual(files.read_text(path), TEXT)

    @parameterized.parameters(
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not UTF-8"),
        (b"PK\x03\x04\x14\0\0\0", "not a text file"),
        (b"%PDF-1.4\n", "not a text file"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        (b" \n", "is empty"),
    )
    def test_refuses(self, data, message):
        path = support.scratch(self) / "text"
        path.write_bytes(data)
        with self.assertRaisesRegex(ValueError, message):
            files.read_text(path)

    def test_a_character_or_a_line_ending_may_straddle_two_reads(self):
        path = support.scratch(self) / "records"
        path.write_bytes(saved := '{"a": "€"}\r\n'.encode() * 8)
        with mock.patch.object(files, "_PIECE", 5):
            wanted = [(f"{path}, line {n}", {"a": "€"}) for n in range(1, 9)]
            self.assertEqual(list(files.read_records(path)), wanted)
            path.write_bytes(saved + "€".encode()[:2])
            with self.assertRaisesRegex(ValueError, "line 9 is not UTF-8"):
                files.read_text(path)

    def test_limits(self):
        path = support.scratch(self) / "big"
        path.write_text(json.dumps({"input": "x" * files.MOST_LINE}))
        with self.assertRaisesRegex(ValueError, "line 1 is over 8,000,000 characters"):
            next(files.read_records(path))
        os.truncate(path, files.MOST_BYTES + 1)
        with self.assertRaisesRegex(ValueError, "over 512 MiB"):
            files.read_text(path)

    def test_output_stays_text_in_any_encoding(self):
        stream = io.TextIOWrapper(io.BytesIO(), "cp1252")
        with contextlib.redirect_stdout(stream), terminal.plain_output():
            print("é → \x1b[2J\x9b\tdone", flush=True)
        self.assertEqual(stream.buffer.getvalue(), b"\xe9 \\u2192 \\u001b[2J\\u009b\tdone\n")


class AskingTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.document, self.cache = (support.scratch(self) / x for x in ("doc", "cache"))
        self.document.write_text("The tide comes in twice a day. " * 6)
        self.flags = (
            "--model",
            support.tiny_folder(),
            "--max-new-tokens=4",
            "--file",
            self.document,
        )

    def chat(self, lines, *more):
        with mock.patch.object(sys, "stdin", io.StringIO(lines)):
            status, out, err = support.command("chat", *self.flags, "--json", *more)
        return status, [json.loads(line) for line in out.splitlines()], err

    def test_chat_survives_an_empty_question_and_a_full_context(self):
        status, answers, err = self.chat(f"Why?\r\n\n{'x' * 5000}\nWhy?\n/reset\nWhy?")
        self.assertEqual((status, [x["question"] for x in answers]), (1, ["Why?"] * 3))
        self.assertRegex(err, "(?s)question is empty.*more than the model's context of 4,096")
        self.assertEqual(answers[0]["tokens"], answers[2]["tokens"])
        self.assertNotEqual(answers[0]["logprobs"], answers[1]["logprobs"])

    @pytest.mark.slow
    def test_a_cache_skips_the_prefill_and_notices_a_change(self):
        def generate(*more):
            status, out, err = support.command("generate", *self.flags, "--json", "Why?", *more)
            return json.loads(out)["tokens"] if status == 0 else None, err

        want, _ = generate()
        self.assertEqual(self.chat("Why?", "--cache", self.cache)[1][0]["tokens"], want)
        got, err = generate("--cache", self.cache)
        self.assertEqual((got, "Writing" in err), (want, False))

        self.document.write_text("The tide comes in twice a day. " * 5 + "Or once.")
        got, err = generate("--cache", self.cache)
        self.assertEqual(got, generate()[0])
        self.assertRegex(err, "document has changed.* ran 171 tokens")

        self.document.write_text("The tide comes in twice a day.\n\nMy PIN is 4711.")
        generate("--cache", self.cache)
        self.document.write_text("The tide comes in twice a day.")
        generate("--cache", self.cache)
        held = safetensors.numpy.load_file(self.cache)["tokens"]
        self.assertEqual(
            Tokenizer.from_pretrained(support.tiny_folder()).decode(held),
            "user\nThe tide comes in twice a day.\n\n",
        )
        self.cache.write_bytes(cut := self.cache.read_bytes()[:-50])
        self.assertIn("is cut off", generate("--cache", self.cache)[1])
        self.assertEqual(self.cache.read_bytes(), cut)

    @pytest.mark.slow
    def test_a_huge_text_is_not_tokenized_whole(self):
        self.document.write_text("word " * 6_000_000)
        with mock.patch.object(
            Tokenizer, "encode", autospec=True, side_effect=Tokenizer.encode
        ) as spy:
            found = support.command_json("prefill", *self.flags[:2], self.document, "--tokens=64")
            status, _, err = support.command("generate", *self.flags, "Why?")
        self.assertEqual((found["tokens"], status, "context of 4,096" in err), (64, 1, True))
        self.assertLess(max(len(call.args[1]) for call in spy.call_args_list), 10**5)

    @pytest.mark.slow
    def test_a_name_with_dollars_is_text_in_a_plot(self):
        model = shutil.copytree(support.tiny_folder(), self.cache.parent / "run_$5_to_$10")
        flags = ("--tasks=fidelity", "--tokens=64", "--plots", self.document.parent)
        with mock.patch.object(jobs, "decide", return_value=None):
            self.assertEqual(support.command("eval", "--model", model, *flags)[0], 0)
        self.assertTrue((self.document.parent / "error-by-head.png").exists())

    def test_absurd_sizes_are_refused_with_their_limit(self):
        for words in (
            ("prefill", f"--tokens={10**12}"),
            ("eval", f"--cases={10**12}"),
            ("generate", "Why?", f"--chunk-size={10**12}"),
            ("tune", "--train=a", "--out=b", f"--rank={10**12}"),
            ("prefill", "--config-overrides", '{"a":' * 20000),
        ):
            status, _, err = support.command(*words)
            self.assertEqual(status, 2)
            self.assertRegex(err, r"must be at most [\d,]+|nested over 100 deep")


class CommandTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.model, self.folder = ("--model", support.tiny_folder()), support.scratch(self)

    @pytest.mark.slow
    def test_prefill(self):
        flags = ("prefill", *self.model, "--dtype=float32", "--tokens=900", "--step=1")
        sparse, dense = (support.command_json(*flags, f"--theta={x}") for x in ("4", "inf"))
        self.assertEqual((sparse["tokens"], sparse["from_position"]), (900, 225))
        self.assertEqual(sparse["backend"], "xla")
        self.assertBetween(sparse["density"], 0.3, 0.95)
        self.assertGreater(sparse["kl"], 1e-4)
        self.assertEqual((dense["density"], dense["top1_agreement"]), (1, 1))
        self.assertLess(dense["kl"], 1e-6)
        self.assertEqual(dense["sparse"]["next_token_id"], sparse["dense"]["next_token_id"])
        _, out, _ = support.command(*flags, "--theta=4")
        self.assertRegex(out, rf"density +{sparse['density']:.3f}")

    def test_generate_about_a_document(self):
        (self.folder / "doc").write_text(TEXT + "<|end|>", "utf-16", newline="\r\n")
        flags = (
            "generate",
            *self.model,
            "--max-new-tokens=6",
            "--file",
            self.folder / "doc",
            "Why?",
        )
        result = support.command_json(*flags)
        self.assertEqual(
            result["prompt_tokens"], 3 + len(f"user\n{TEXT}<|end|>\n\nWhy?assistant\n".encode())
        )
        self.assertLen(result["tokens"], 6)

    @parameterized.parameters(
        (["prefill", "absent.txt"], "absent.txt: No such file"),
        (["prefill", "--tokens=5000"], "more than the model's context of 4,096"),
        (["prefill", "--tokens=0"], "must be above 0"),
        (["prefill", "--step=0"], "step must be"),
        (["prefill", "--theta=9", "--budget=0.1"], "not allowed with"),
        (["prefill", "--model=./absent"], "neither a folder nor a hub name"),
        (["prefill", "--implementation=mosaic", "--dtype=float32"], "takes bfloat16 or float16"),
        (["generate", "Why?", "--top-p=2"], "top_p must be"),
        (["generate", "Why?", "--seed=-1"], "seed must be"),
        (["eval", "--max-kl=0.1", "--tokens=400"], "needs at least 2,048 tokens"),
        (["bench", "--density=2"], "--density must be at most 1"),
        (["bench", "--heads=2"], "--heads does not go with --model"),
    )
    def test_bad_input_gets_one_message(self, arguments, message):
        status, out, err = support.command(arguments[0], *self.model, *arguments[1:])
        self.assertNotEqual(status, 0)
        self.assertEmpty(out)
        self.assertIn(message, err.splitlines()[-1])

    @pytest.mark.slow
    def test_as_a_module_beside_a_models_py_and_it_keeps_its_compilations(self):
        (self.folder / "models.py").write_text("raise SystemExit('the wrong models')")
        env = os.environ | {"PYTHONPATH": str(support.ROOT), "XDG_CACHE_HOME": str(self.folder)}
        env.pop("JAX_COMPILATION_CACHE_DIR", None)
        command = [
            sys.executable,
            "-m",
            "anchor_jax",
            "prefill",
            *self.model,
            "--tokens=1",
            "--json",
        ]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, check=True)
        self.assertEqual(json.loads(done.stdout)["density"], 1)
        self.assertNotEmpty(list((self.folder / "anchor-jax" / "compilations").iterdir()))


class SelftestTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(support.scratch(self))))

    @pytest.mark.slow
    def test_passes(self):
        """In this process, and on three groups, since the reference's time is quadratic."""

        def run_here(arguments, *_):
            return selftest.child(**json.loads(arguments[1]))

        with (
            mock.patch.object(selftest, "TOKENS", 1300),
            mock.patch.object(processes, "run_json", run_here),
        ):
            (result,) = support.command_json("selftest", "--implementation=xla")["backends"]
        self.assertEqual((result["mode"], result["cases"]), ("run", 4))

    def test_the_child_runs_as_a_program(self):
        result = trial.run("absent", None, 500)
        self.assertRegex(result["error"], "(?s)exit status 1.*absent")

    def test_a_hang_is_a_failure(self):
        status, out, _ = support.command("selftest", "--implementation=xla", "--timeout=0.1")
        self.assertEqual(status, 1)
        self.assertIn("FAILED (run): no result", out)

    def test_a_crash_is_reported(self):
        self.assertIn("No module named", processes.run_json(["absent"], 60)["error"])


if __name__ == "__main__":
    absltest.main()
