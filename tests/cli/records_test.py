"""`generate --data`. All but `AnswersTest` put an echo in place of the model's generation."""

import datetime
import errno
import functools
import io
import itertools
import json
import os
import shutil
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
from absl.testing import absltest, parameterized

from anchor_jax.answering import output, run
from anchor_jax.cli import asking
from anchor_jax.models import Llama, Tokenizer, transcript
from anchor_jax.models.runtime import prefill
from anchor_jax.models.runtime.batching import Completion
from anchor_jax.system import files
from tests import support

TIDES = "The tide comes in twice a day. " * 6
RECORDS = [
    {"id": 0, "prompt": "Why?"},
    {"id": 1, "document": TIDES, "question": "How often?"},
    {"id": 2, "prompt": "Name a colour, and then name another one that goes well with it."},
    {"id": 3, "document": "Short.", "question": "Is it?"},
    {"id": 4, "document": TIDES, "question": "What comes in?"},
    {"id": 5, "prompt": "Why?"},
]


@functools.cache
def tiny():
    folder = support.tiny_folder()
    return Llama.from_pretrained(folder, "float32"), Tokenizer.from_pretrained(folder)


class FolderTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = support.scratch(self)
        self.data = self.folder / "in.jsonl"
        self.out = self.folder / "out.jsonl"
        self.journal = self.folder / "out.jsonl.journal"
        self.write(RECORDS)

    def write(self, records):
        self.data.write_text("".join(f"{json.dumps(x)}\n" for x in records))

    def command(self, *more):
        paths = ("--model", support.tiny_folder(), "--data", self.data, "--out", self.out)
        return support.command("generate", *paths, "--max-new-tokens=4", *more)

    def answers(self, *more):
        status, _, err = self.command(*more)
        self.assertEqual(status, 0, err)
        return [json.loads(line) for line in self.out.read_text("utf-8").splitlines()]

    def contents(self):
        return {x.name: (x.read_bytes(), x.stat().st_mtime_ns) for x in self.folder.glob("*.*")}

    def assert_refused(self, message, *more):
        before = self.contents()
        status, out, err = self.command(*more)
        self.assertEqual((status, out), (1, ""))
        self.assertRegex(err.splitlines()[-1], message)
        self.assertEqual(self.contents(), before)


class AnswersTest(FolderTest):
    def alone(self, record, *flags):
        flags = ("--model", support.tiny_folder(), "--max-new-tokens=4", *flags)
        if "document" in record:
            (self.folder / "document").write_text(record["document"])
            flags += ("--file", self.folder / "document")
        found = support.command_json("generate", *flags, record.get("prompt") or record["question"])
        wanted = {name: found[name] for name in ("text", "reason", "prompt_tokens")}
        return wanted | {"new_tokens": len(found["tokens"])}

    @pytest.mark.slow
    def test_each_answer_is_that_of_its_record_alone(self):
        raw = ("--raw", "--temperature=0.8", "--top-k=20", "--repetition-penalty=1.3", "--seed=7")
        for flags in ((), raw):
            self.out.unlink(missing_ok=True)
            wanted = [x | {"generated": self.alone(x, *flags)} for x in RECORDS]
            self.assertEqual(self.answers(*flags), wanted)

        self.out.unlink()
        stop = next(c for x in wanted for c in x["generated"]["text"] if c.isalnum())
        flags = (*raw, "--stop", stop)
        found = [x["generated"] for x in self.answers(*flags)]
        self.assertEqual(found, [self.alone(x, *flags) for x in RECORDS])
        self.assertIn("stop_string", [x["reason"] for x in found])

    @pytest.mark.slow
    def test_a_shared_document_is_prefilled_once(self):
        with mock.patch.object(prefill, "prefill_step", wraps=prefill.prefill_step) as step:
            prompt_tokens = sum(x["generated"]["prompt_tokens"] for x in self.answers())
        prefilled = sum(int(call.args[2].sum()) for call in step.call_args_list)
        self.assertBetween(prefilled, prompt_tokens / 2, prompt_tokens - len(TIDES))


class EchoTest(FolderTest):
    """Each answer is its seed and its prompt. They come in pairs, from the last to the first."""

    def setUp(self):
        super().setUp()
        model, tokenizer = tiny()
        self.batches = []
        self.load = self.enter_context(mock.patch.object(asking, "load_model", return_value=model))
        self.enter_context(mock.patch.object(run, "completions", self.echo))
        self.enter_context(mock.patch.object(Tokenizer, "from_pretrained", return_value=tokenizer))

    def echo(self, model, prompts, request, *, seeds, start, **_):
        order = list(range(len(prompts)))[::-1]
        for indices in (order[i : i + 2] for i in range(0, len(order), 2)):
            texts = [f"{seeds[i]} {request.tokenizer.decode(prompts[i])}" for i in indices]
            self.on_batch(texts)
            pairs = zip(indices, texts, strict=True)
            yield [Completion(i, [1], [0.0], "stop_token", text) for i, text in pairs]

    def on_batch(self, texts):
        self.batches.append(texts)


class ReadingTest(EchoTest):
    def test_other_fields_stay_as_they_were_spelt(self):
        fields = '{"z":1e400,"n":123456789012345678901234567890.10, "é":"\\ud83d ☃", "prompt":"é" '
        self.data.write_text(f"{fields}}}", "utf-8")
        _, _, err = self.command("--raw")
        answer = '{"text": "0 é", "reason": "stop_token", "prompt_tokens": 2, "new_tokens": 1}'
        self.assertEqual(self.out.read_text("utf-8"), f'{fields}, "generated": {answer}}}\n')
        self.assertRegex(err, r"(?s)not shown to the model: \['z', 'n', 'é'\].*Answering.*1/1")

    def test_an_answer_stays_text_on_one_line(self):
        self.write([{"prompt": (text := "a\x1b[2J\x9b\u2028\x85\nb")}])
        (record,) = self.answers("--raw")
        self.assertEqual(record["generated"]["text"], f"0 {text}")
        self.assertTrue(self.out.read_text().removesuffix("\n").isprintable())

    def test_a_file_from_windows_or_a_pipe_is_the_same_run(self):
        self.answers()
        clean = self.out.read_bytes()
        saved = self.data.read_text().replace("\n", " \r\n\r\n").encode("utf-16")
        self.data.write_bytes(saved)
        self.assertIn("6 of them were answered before", self.command()[1])
        self.out.unlink()
        with mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved))):
            self.answers("--data=-")
        self.assertEqual(self.out.read_bytes(), clean)

    def test_a_tables_spare_cells_and_ids_are_no_mistakes(self):
        self.write(
            [
                {"prompt": "a", "document": None, "question": "", "document_id": 1},
                {"prompt": None, "document": "b", "question": "c", "prompt2": "d"},
            ]
        )
        texts = [x["generated"]["text"] for x in self.answers("--raw")]
        self.assertEqual(texts, ["0 a", "0 b\n\nc"])

    def test_another_field_can_take_the_answers(self):
        self.write([{"prompt": "a", "generated": "kept"}])
        self.assert_refused("line 1 has a field 'generated'.*--out-field")
        (record,) = self.answers("--out-field=second", "--raw")
        self.assertEqual((record["generated"], record["second"]["text"]), ("kept", "0 a"))

    def test_seeds_vary_by_the_records_numbers(self):
        found = self.answers(f"--seed={2**32 - 2}", "--vary-seed")
        seeds = [int(x["generated"]["text"].split()[0]) for x in found]
        self.assertEqual(seeds, [2**32 - 2, 2**32 - 1, 0, 1, 2, 3])

    @parameterized.parameters(
        ('{"prompt": "a",', "is not valid JSON.*whole on one line"),
        ("{'prompt': 'a'}", "is not valid JSON.*at column 2, in .*'prompt'"),
        ('"a"', "must be a JSON object"),
        ('{"prompt": "a", "prompt": "b"}', "'prompt' comes more than once"),
        ('{"prompt": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "nested over 100 deep"),
        ('{"prompt": "a", "x": ' + "[" * 10**5 + "}", "nested over 100 deep"),
        ('{"text": "a"}', r"needs a 'prompt', or .* it has \['text'\]"),
        ('{"question": "a"}', "needs a 'prompt', or a 'document' and a 'question'"),
        ('{"promt": "a"}', "'promt', which is not read; name it 'prompt'"),
        ('{"prompt": "a", "Documnet": "b"}', "name it 'document'"),
        ('{"prompt": "a", "document": "b"}', "both 'prompt' and 'document'"),
        ('{"prompt": ["a"]}', "needs a string 'prompt'"),
        ('{"prompt": " "}', "the prompt is empty"),
        ('{"document": "", "question": "a"}', "the document is empty"),
        ('{"document": "a", "question": null}', "needs a string 'question'; it has null"),
        ('{"prompt": "\\ud83d"}', "not valid Unicode"),
        (json.dumps({"document": "a" * 4090, "question": "b"}), "context of 4,096"),
    )
    def test_a_bad_record_is_named_before_any_work(self, line, message):
        self.data.write_text(f"{json.dumps(RECORDS[0])}\n\n{line}\n")
        self.assert_refused(f"in.jsonl, line 3.*{message}")
        self.load.assert_not_called()

    def test_flags_that_nothing_would_read_are_refused(self):
        self.assert_refused("a question or --data, not both", "Why?")
        self.assert_refused("--file does not go with --data", "--file", self.data)
        self.assert_refused("--data needs --out", "--out=-")
        self.assert_refused("error: no chat template", "--raw", '--template-variables={"a": 1}')
        self.assertIn("give a question, or --data", support.command("generate")[2])
        self.assertIn("--out does not go with", support.command("generate", "Why?", "--out=a")[2])

    @pytest.mark.slow
    def test_ten_times_the_records_take_less_memory_than_their_text(self):
        def peak_and_size(count):
            self.out.unlink(missing_ok=True)
            shared = [{"document": TIDES * 3, "question": f"{i}?"} for i in range(count)]
            self.write(shared + [{"prompt": f"{i} {TIDES}"} for i in range(count)])
            tracemalloc.start()
            self.assertEqual(self.command("--raw")[0], 0)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            return peak, self.data.stat().st_size

        self.addCleanup(tracemalloc.stop)
        self.on_batch = lambda _: None
        self.enter_context(mock.patch.object(run, "_MOST_PROMPTS", 10))
        self.enter_context(mock.patch.object(files, "_PIECE", 1024))
        self.command("--raw")  # Imports and caches come first.
        few, few_bytes = peak_and_size(20)
        many, many_bytes = peak_and_size(200)
        self.assertLess(many - few, many_bytes - few_bytes)


class ResumingTest(EchoTest):
    def test_after_a_kill_at_any_moment_the_rest_is_done_once(self):
        """A run only appends, so a kill leaves some of its appends and a start of the next."""
        appends = []
        append = output._append

        def record(path, size, pieces):
            appends.append((path.name, b"".join(pieces)))
            return append(path, size, [appends[-1][1]])

        with mock.patch.object(output, "_append", record):
            self.answers()
        whole = {x: x.read_bytes() for x in (self.out, self.journal)}
        batches = list(self.batches)
        self.assertLen(batches, 3)

        held = {}
        for name, data in appends:
            first_line = data.find(b"\n") + 1
            for cut in sorted({0, 9, max(first_line - 1, 0), first_line, max(len(data) - 1, 0)}):
                left = held | {name: held.get(name, b"") + data[:cut]}
                self.out.unlink()
                for file, content in left.items():
                    (self.folder / file).write_bytes(content)
                self.batches.clear()
                self.answers()
                self.assertEqual({x: x.read_bytes() for x in whole}, whole)
                self.assertEqual(self.batches, batches[left[self.journal.name].count(b"\n\n") :])
            held[name] = held.get(name, b"") + data

    def test_a_finished_run_does_nothing_and_a_deleted_one_starts_again(self):
        self.answers()
        before = self.contents()
        _, out, _ = self.command("--json", "--temperature=0")
        self.assertEqual(json.loads(out), {"out": str(self.out), "records": 6, "resumed_from": 6})
        self.assertEqual((self.contents(), self.load.call_count), (before, 1))
        self.out.unlink()
        self.assertEqual(self.answers("--raw")[0]["generated"]["text"], "0 Why?")

    def test_a_run_that_failed_before_any_answer_holds_nothing(self):
        self.load.side_effect = MemoryError
        self.assertEqual(self.command()[0], 1)
        self.load.side_effect = None
        self.assertLen(self.answers("--bits=4"), 6)

    def test_another_runs_output_is_refused(self):
        self.answers()
        for flag, difference in {
            "--seed=1": "seed 0, not 1",
            "--max-new-tokens=5": "max_new_tokens 4, not 5",
            "--stop=a": "stop_strings None",
            "--raw": "raw False, not True",
            '--template-variables={"a": 1}': "template_variables",
            "--dense": "attention .*, not dense",
            "--budget=0.1": "attention",
            "--dtype=bfloat16": "dtype",
            "--bits=8": "bits None, not 8",
            '--config-overrides={"rope_theta": 9}': "config_overrides",
            "--out-field=a": "out_field",
        }.items():
            self.assert_refused(f"another run, which has {difference}", flag)

        moved = shutil.copytree(support.tiny_folder(), self.folder / "model")
        self.assertEqual(self.command("--model", moved)[0], 0)
        weights = bytearray((moved / "model.safetensors").read_bytes())
        weights[-4] ^= 1
        (moved / "model.safetensors").write_bytes(weights)
        self.assert_refused("another run, which has model", "--model", moved)
        self.write([*RECORDS[:5], RECORDS[5] | {"id": 6}])
        self.assert_refused("another run, which has records")

    def test_answers_that_wait_for_their_turn_belong_to_their_run(self):
        self.on_batch = mock.Mock(side_effect=[None, KeyboardInterrupt])
        self.assertEqual((self.command()[0], self.out.read_bytes()), (130, b""))
        self.assert_refused("another run", "--seed=1")

    def test_anything_else_in_the_output_is_refused(self):
        self.assert_refused("--out is the input", "--out", self.data)
        self.assert_refused("must be a regular file", "--out", self.folder)
        self.assert_refused("folder that exists", "--out", self.folder / "absent" / "out")
        self.out.write_text("mine")
        self.assert_refused("is not empty, and no out.jsonl.journal")
        self.out.unlink()
        self.journal.write_text("Dear diary")
        self.assert_refused("is not a run's journal")
        self.journal.unlink()

        self.answers()
        out = self.out.read_bytes()
        for changed, line in ((out + b"\n", 7), (out.replace(b'"id": 3', b'"id": 9'), 4)):
            self.out.write_bytes(changed)
            self.assert_refused(f"line {line} is not what this run wrote")
        journal = self.journal.read_bytes()
        self.journal.write_bytes(journal + b"6 {}\n\n")
        self.assert_refused("is damaged")
        self.journal.write_bytes(journal.replace(b'"version": 1', b'"version": 2'))
        self.assert_refused("has format version 2")

    def test_a_second_run_cannot_join_in(self):
        (link := self.folder / "link").symlink_to(self.out)
        self.on_batch = lambda _: self.assert_refused("another process is answering", "--out", link)
        self.assertLen(self.answers(), 6)

    def test_an_output_that_is_emptied_meanwhile_is_noticed(self):
        self.on_batch = lambda _: self.out.write_bytes(b"")
        self.assertIn("another program has changed", self.command()[2])

    def test_a_full_disk_is_named_and_loses_nothing(self):
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with mock.patch.object(os, "fsync", side_effect=[None, None, None, full]):
            status, _, err = self.command()
        self.assertEqual(status, 1)
        self.assertRegex(err, "journal could not be written: No space.*same command goes on")
        self.assertEqual([x["id"] for x in self.answers()], list(range(6)))

    def test_a_record_that_overflows_is_named_and_stops_no_other(self):
        def overflow(texts):
            if any("colour" in text or "How often" in text for text in texts):
                raise FloatingPointError

        self.on_batch = overflow
        status, _, err = self.command()
        self.assertEqual(status, 1)
        self.assertRegex(err, message := "2 have no text .* first on its line 2")
        found = [json.loads(line)["generated"] for line in self.out.read_text().splitlines()]
        self.assertEqual([x["text"] is None for x in found], [0, 1, 1, 0, 0, 0])
        self.assertEqual(found[1]["reason"], "not_finite")
        self.assert_refused(message)  # It is not tried again, and not forgotten.

    def test_the_journal_is_as_private_as_the_output(self):
        self.out.touch(0o600)
        self.answers()
        self.assertEqual(self.journal.stat().st_mode & 0o777, 0o600)

    def test_a_run_keeps_its_day_for_a_template_that_prints_the_date(self):
        definition = Path(support.tiny_folder(), "tokenizer.json").read_text("utf-8")
        template = "{{ strftime_now('%Y') }}" + support.TEMPLATE
        dated = Tokenizer(definition, template, {"eos_token": "<|end|>"})
        Tokenizer.from_pretrained.return_value = dated
        self.on_batch = mock.Mock(side_effect=[None, KeyboardInterrupt, None, None])
        with mock.patch.object(transcript, "datetime") as clock:
            midnight = [datetime.date(1999, 12, 31)], itertools.repeat(datetime.date(2000, 1, 1))
            clock.date.today.side_effect = itertools.chain(*midnight)
            self.assertEqual(self.command()[0], 130)
        self.assertEqual({x["generated"]["text"][:6] for x in self.answers()}, {"0 1999"})


if __name__ == "__main__":
    absltest.main()
