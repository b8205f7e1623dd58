"""That the benchmark measures and reports the right things. No test here judges a speed."""

import json
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest

from anchor_jax import AnchorConfig, backends
from anchor_jax.backends.records import Records
from anchor_jax.bench import decoding, measure, op, report
from anchor_jax.models import Llama
from anchor_jax.selection.config import with_defaults
from anchor_jax.system import processes, progress
from anchor_jax.testing.verify import MismatchError
from studies import balance, lone_keys
from tests import support

SMALL = ("--tokens=2048", "--heads=2", "--kv-heads=1", "--head-dim=64", "--repeats=1")
TINY_8B = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 64, "vocab_size": 512}
TINY_8B |= {"num_attention_heads": 4, "num_key_value_heads": 2}
RANDOM = ("--model=random-llama-3.1-8b", "--config-overrides", json.dumps(TINY_8B), "--repeats=1")


def hang():
    program = measure.Program(jnp.negative, 1.0, hang_seconds=0.2)
    program._compiled = lambda _: time.sleep(60)
    program.result()


class BenchTest(absltest.TestCase):
    @pytest.mark.slow
    def test_op(self):
        plot = support.scratch(self) / "plot.png"
        flags = (*SMALL, "--density=0.6", "--only=op", "--plot", plot)
        (row,) = support.command_json("bench", *flags)["results"]
        self.assertEqual(row["inputs"], "synthetic")
        self.assertAlmostEqual(row["density"], 0.6, delta=0.006)
        speedup = min(row["baseline_seconds"].values()) / row["seconds"]
        self.assertAlmostEqual(row["share_of_limit"], speedup * row["density"])
        flops = 2 * 4 * 64 * row["density"] * 2048 * 2049 / 2
        self.assertAlmostEqual(row["tflops"] * 1e12 * row["seconds"] / flops, 1)
        self.assertStartsWith(plot.read_bytes(), b"\x89PNG")

    @pytest.mark.slow
    def test_balance_where_nothing_is_dropped(self):
        config = AnchorConfig(theta=float("inf"), step=1)
        model = Llama.from_pretrained(support.tiny_folder(), attention=config)
        two, three = balance.run(model, support.random_tokens(512), (2, 3))
        late_half = sum(range(257, 513)) / sum(range(513))
        self.assertAlmostEqual(two.pop("in_order"), 2 * late_half)
        self.assertEqual(two, {"devices": 2, "dealt": 1, "by_heads": 1})
        self.assertIsNone(three["by_heads"])

    @pytest.mark.slow
    def test_a_wrong_answer_gets_no_figure(self):
        right = op.anchor_attention
        with (
            mock.patch.object(op, "anchor_attention", lambda *a, **k: 1.1 * right(*a, **k)),
            self.assertRaisesRegex(MismatchError, "sampled rows are off"),
        ):
            op.run(
                op.Case(2048, None, 2, 1, 64),
                with_defaults(AnchorConfig()),
                np.dtype("f4"),
                backends.named("xla"),
                1,
            )

    def test_lone_keys_counts_the_far_pairs_and_those_that_are_lost(self):
        query, key = np.zeros((2, 1024, 1, 4), np.float32)
        query[..., 0], key[0, :, 0] = 2, 20  # Every row gives the sink a score of 20.
        query[600, :, 1], key[200, :, 1], key[500, :, 1] = 2, 21, 21  # One is in the window.
        for theta, lost in ((-9, 1), (np.inf, 0)):
            counts = lone_keys.count(query, key, AnchorConfig(theta=theta, step=1))
            self.assertEqual(counts.tolist(), [[1, lost]])

    @absltest.skipUnless(jax.default_backend() == "cpu", "PyTorch is the CPU's baseline")
    def test_a_python_without_torch(self):
        python = support.scratch(self) / "python"
        python.write_text("#!/bin/sh\necho \"No module named 'torch'\" >&2; exit 1\n")
        python.chmod(0o755)
        with (
            self.assertRaisesRegex(ValueError, "could not run PyTorch: No module"),
            measure.torch_timer(str(python), "attention") as timer,
        ):
            timer()

    @absltest.skipUnless(jax.default_backend() == "cpu", "transformers is the CPU's baseline")
    def test_decoding_gives_the_time_of_one_token(self):
        python = support.scratch(self) / "python"
        python.write_text("#!/bin/sh\nwhile read _; do echo 2.0; done\n")
        python.chmod(0o755)
        flags = ("--model", support.tiny_folder(), "--tokens=64", "--torch-python", python)
        (row,) = support.command_json("bench", "--decode", "--repeats=1", *flags)["results"]
        self.assertEqual((row["tokens"], row["baseline_seconds"]), (64, {"transformers": 2 / 8}))
        self.assertEqual(report.decoding_table([row])[2], ["transformers", "250.0 ms a token"])

    @absltest.skipUnless(jax.default_backend() == "cpu", "transformers is the CPU's baseline")
    @pytest.mark.slow
    def test_whole_model_beside_transformers(self):
        python = support.scratch(self) / "python"
        python.write_text(
            "#!/bin/sh\nwhile read _; do [ $6 = bfloat16 ] && echo 0.25 || echo 1; done\n"
        )
        python.chmod(0o755)
        flags = ("--model", support.tiny_folder(), "--tokens=64", "--torch-python", python)
        (row,) = support.command_json("bench", "--repeats=1", *flags)["results"]
        self.assertAlmostEqual(row["speedup_over_transformers"], 0.25 / row["seconds"])
        self.assertEqual(row["transformers_dtype"], "bfloat16")
        self.assertIn("speedup over transformers", dict(report.table([row])))

    @pytest.mark.slow
    def test_whole_model_reaches_the_density(self):
        flags = ("--model", support.tiny_folder(), "--tokens=1024", "--step=1", "--repeats=1")
        status, out, _ = support.command("bench", *flags, "--density=0.8")
        self.assertEqual(status, 0)
        self.assertRegex(out, r"density +0\.(79|80)")

    @pytest.mark.slow
    def test_the_table_times_the_default_config_with_a_theta_beside_it(self):
        with mock.patch.object(op, "CPU_CASES", (op.Case(2048, 0.6, 2, 1, 64),)):
            (row,) = support.command_json("bench", "--repeats=1")["results"]
        self.assertEqual(AnchorConfig(**row["config"]), with_defaults(AnchorConfig()))
        for result in (row, row["with_theta"]):
            self.assertAlmostEqual(result["density"], 0.6, delta=0.006)
            dense = min(row["baseline_seconds"].values())
            self.assertAlmostEqual(result["speedup"], dense / result["seconds"])
        self.assertSameElements(
            row["stage_seconds"], ["anchor", "anchor and selection", "attention"]
        )
        cells = dict(report.table([row]))
        self.assertEqual(cells["setting"], "budget 0.015")
        self.assertIn("with a theta", cells)

    def test_only_the_op_and_its_baseline(self):
        flags = (*SMALL, "--density=0.6", "--fit-inputs", "--only=op")
        (row,) = support.command_json("bench", *flags)["results"]
        self.assertAlmostEqual(row["density"], 0.6, delta=0.006)
        self.assertIn("speedup", row)
        self.assertNoCommonElements(row, ["stage_seconds", "with_theta"])

    @pytest.mark.slow
    def test_random_weights_give_the_default_config_a_density(self):
        flags = (*RANDOM, "--tokens=2048", "--density=0.6", "--fit-inputs")
        (row,) = support.command_json("bench", *flags)["results"]
        self.assertEqual(AnchorConfig(**row["config"]), with_defaults(AnchorConfig()))
        self.assertEqual(row["inputs"], "synthetic weights and tokens")
        self.assertAlmostEqual(row["density"], 0.6, delta=0.018)

    @pytest.mark.slow
    def test_decoding_beside_the_time_to_read(self):
        (row,) = support.command_json("bench", "--decode", *RANDOM, "--tokens=64")["results"]
        a_layer = 256 * (2 * 256 + 2 * 128 + 3 * 64 + 2) + 2 * 64 * 128
        entries = 2 * a_layer + 512 * 256 + 256  # The embeddings are only looked up.
        self.assertEqual(row["read_bytes"], entries * (4 if jax.default_backend() == "cpu" else 2))
        self.assertAlmostEqual(row["read_seconds"] * row["bytes_per_second"], row["read_bytes"])

    def test_a_token_reads_neither_other_experts_nor_keys_outside_a_window(self):
        def extra(name, **changes):
            one, other = (
                Llama.from_pretrained(support.DATA / name, "float32", config_overrides=x)
                for x in (None, changes)
            )
            return (decoding.bytes_to_read(other, 200) - decoding.bytes_to_read(one, 200)) // 4

        self.assertEqual(extra("qwen3_moe", num_experts_per_tok=3), 2 * 3 * 8 * 32)
        self.assertGreater(extra("mistral_window", sliding_window=200), 0)

    def test_a_kernel_that_hangs_ends_its_process(self):
        with self.assertRaisesRegex(AssertionError, "a kernel hung for 0.2 s"):
            support.finish(support.start(hang))

    def test_a_gpu_times_a_short_program_in_a_burst(self):
        program, runs = measure.Program(jnp.negative, 1.0), []
        program._compiled = runs.append
        with (
            mock.patch.object(jax, "default_backend", lambda: "gpu"),
            mock.patch.object(progress.Stopwatch, "seconds", property(lambda _: 1 / 64)),
        ):
            self.assertEqual(program(), 1 / 64 / 7)
        self.assertLen(runs, 1 + 7)

    @pytest.mark.slow
    def test_inputs_with_nothing_to_drop(self):
        flags = (*SMALL, "--density=1", "--fit-inputs")
        (row,) = support.command_json("bench", *flags)["results"]
        self.assertEqual((row["config"]["budget"], row["with_theta"]["theta"]), (0.015, "Infinity"))
        self.assertGreater(row["density"], 0.999)


class SweepTest(absltest.TestCase):
    """On a mock H100, whose first tiling hangs and whose last is the fastest."""

    def setUp(self):
        super().setUp()
        self.target, self.calls = support.mock_gpu(self), []

        def child(arguments, *_):
            self.calls.append(" ".join(arguments))
            if '"tiling": [256' in self.calls[-1]:
                return {"error": "no result in 90 s"}
            return {"results": [{"seconds": 1 if "[128, 64, 6]" in self.calls[-1] else 2}]}

        self.enter_context(mock.patch.object(processes, "run_json", child))

    def tiling(self, *shape):
        return backends.resolve("mosaic", backends.Shape(*shape), self.target).options.tiling

    def test_the_winner_is_kept_by_shape(self):
        flags = ("bench", "--sweep", "--implementation=mosaic", "--dtype=float16", "--tokens=8192")
        self.assertEqual(support.command_json(*flags, "--head-dim=128")["tiling"], [128, 64, 6])
        longer = backends.Shape("float16", 128, 4, 131072)
        Records(self.target.gpu, "mosaic").record_tiling(longer, (128, 128, 3))
        self.assertEqual(self.tiling(jnp.float16, 128, 4, 16384), (128, 64, 6))
        self.assertEqual(self.tiling(jnp.float16, 128, 4, 65536), (128, 128, 3))
        for other in (("bfloat16", 128, 4), ("float16", 64, 4), ("float16", 128, 2)):
            self.assertNotEqual(self.tiling(*other, 8192), (128, 64, 6))
        self.assertEqual(self.tiling(jnp.float16, 128, 4, 2**20), (256, 64, 4))

    def test_with_no_sweep_the_length_picks_the_tiling(self):
        found = [self.tiling(jnp.bfloat16, 128, 4, keys) for keys in (8192, 32768, 32769)]
        self.assertEqual(found, [(128, 128, 3), (128, 128, 3), (256, 64, 4)])

    def test_xla_has_nothing_to_sweep(self):
        status, _, err = support.command("bench", "--sweep", "--implementation=xla")
        self.assertEqual(status, 1)
        self.assertIn("the backend is xla", err)


if __name__ == "__main__":
    absltest.main()
