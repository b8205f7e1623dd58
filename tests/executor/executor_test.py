"""That the executor catches faults planted in real kernels, and refuses what it cannot judge."""

import copy
import dataclasses
import functools
import re

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from anchor_jax import anchor_attention
from anchor_jax.testing.synthetic import striped_inputs
from tests import deviceless, executor
from tests.executor import machine

WAIT = r"mbarrier\.try_wait\.parity\S* P1,[^;]*;"
PASSED = "mov.pred P1, 1;"
loaded = functools.lru_cache(2)(executor.Machine)  # Once for all its seeds.


@functools.cache
def launches(name):
    gpu = executor.Gpu(name)
    query, key, value = striped_inputs(0, (1, 1400, 1, 128), 1, jnp.bfloat16)
    driver = gpu.driver("mosaic" if name == "H100" else "mosaic_mma")
    out = anchor_attention(query[:, 1300:], key, value, q_offset=1300, implementation=driver)
    out.block_until_ready()
    return gpu.last


def results(kernel, buffers, seed=0):
    buffers = copy.deepcopy(buffers)
    loaded(kernel).launch(buffers, seed)
    return [x.tobytes() for x in buffers]


@deviceless.needs_compiler
class PlantedFaultTest(parameterized.TestCase):
    def planted(self, gpu, name, pattern, replacement, count=0):
        kernel, buffers = launches(gpu)[f"anchor_{name}"]
        ptx, found = re.subn(pattern, replacement, kernel.ptx, count=count)
        self.assertGreater(found, 0)
        return dataclasses.replace(kernel, ptx=ptx), buffers

    @parameterized.named_parameters(
        ("no_proxy_fence", "H100", "attend", r"fence\.proxy[^;]*;", "", 0, "no proxy fence"),
        ("no_fence_in_selection", "H100", "select", r"fence\.proxy[^;]*;", "", 0, "no proxy fence"),
        ("no_wgmma_fence", "H100", "attend", r"wgmma\.fence[^;]*;", "", 0, "no wgmma.fence"),
        ("no_wait_for_a_free_slot", "H100", "attend", WAIT, PASSED, 1, "race|deadlock"),
        ("no_waits_at_all", "H100", "attend", WAIT, PASSED, 0, "race"),
        ("no_wait_for_wgmma", "H100", "attend", r"wgmma\.wait[^;]*;", "", 0, "still be reading"),
        ("early_exit", "H100", "attend", r"cp\.async\.wait_all;", "", 0, "may be in flight"),
        ("no_wait_for_keys", "H100", "score", r"cp\.async\.wait_all;", "", 0, "still be writing"),
        ("one_batch_too_few", "A100", "attend", "wait_group 0", "wait_group 1", 0, "be writing"),
        ("no_warpgroup_barrier", "A100", "attend", r"bar\.sync (%r\d+|1), 128;", "", 0, "race"),
        ("no_block_barrier", "H100", "select", r"bar\.sync 0;", "", 0, "race"),
        ("no_barrier_after_init", "H100", "attend", r"bar\.sync 0;", "", 0, "not be initialised"),
        ("count_too_low", "H100", "attend", r"(\+\d+\]), 128;", r"\1, 64;", 0, "race|deadlock"),
        ("count_too_high", "H100", "attend", r"(\+\d+\]), 128;", r"\1, 160;", 0, "deadlock"),
        ("one_consumer_frees", "H100", "attend", r"(%r\d+), 256;", r"\1, 128;", 1, "race"),
        ("too_many_registers", "H100", "attend", r"u32 232;", "u32 240;", 0, "deadlock"),
        ("past_the_buffer", "H100", "attend", r"\], 16;", "+4096000], 16;", 1, "outside"),
    )  # fmt: skip
    def test_is_a_fault(self, gpu, name, pattern, replacement, count, message):
        kernel, buffers = self.planted(gpu, name, pattern, replacement, count)
        for seed in range(3):
            with self.assertRaisesRegex(executor.Fault, message):
                results(kernel, buffers, seed)

    @parameterized.named_parameters(
        (
            "gather_with_another_swizzle",
            "H100",
            r"(cp\.async\.cg\S*) \[(%r\d+)(\+[^;]*;)",
            r"{ .reg .b32 at; xor.b32 at, \2, 16; \1 [at\3 }",
        ),
        ("ldmatrix_with_another_swizzle", "A100", r"(xor\.b32\s+%r\d+, %r\d+), 64;", r"\1, 96;"),
        ("scores_used_in_flight", "H100", r"(wait_group\.sync\.aligned) 1", r"\1 2"),
    )
    def test_changes_the_result(self, gpu, pattern, replacement):
        right = results(*launches(gpu)["anchor_attend"])
        self.assertEqual(results(*launches(gpu)["anchor_attend"], seed=1), right)
        self.assertNotEqual(results(*self.planted(gpu, "attend", pattern, replacement)), right)


class InstructionTest(absltest.TestCase):
    def run_warp(self, code):
        """Returns what each of 32 threads leaves in %r1."""
        ptx = f""".entry k() {{
            .reg .pred %p<2>; .reg .b32 %r<4>; .reg .b64 %rd<2>;
            mov.u32 %r0, %tid.x;
            {code}
            ld.param.b64 %rd0, [k_param_0]; mad.wide.u32 %rd1, %r0, 4, %rd0;
            st.global.b32 [%rd1], %r1; ret;
            $L__func_end0"""
        out = np.zeros(32, np.int32)
        executor.Machine(executor.Kernel("k", ptx, (0,), (1, 1, 1), 32, 0, 32, 0)).launch([out])
        return out

    def test_an_unknown_instruction_says_how_to_add_it_and_then_runs(self):
        with self.assertRaisesRegex(executor.Unsupported, r'popc.b32; add .* @handles\("popc"\)'):
            self.run_warp("popc.b32 %r1, %r0;")

        @machine.handles("popc")
        def count_bits(warp, instruction):
            out, x = (warp.value(operand, "b32") for operand in instruction.operands)
            return lambda: np.bitwise_count(x, out)

        self.addCleanup(machine._handler_of.cache_clear)
        self.addCleanup(machine._HANDLERS.pop, "popc")
        want = [lane.bit_count() for lane in range(32)]
        self.assertEqual(self.run_warp("popc.b32 %r1, %r0;").tolist(), want)

    def test_an_unknown_modifier_is_not_ignored(self):
        with self.assertRaisesRegex(executor.Unsupported, r"know \.sat in add\.sat\.s32"):
            self.run_warp("add.sat.s32 %r1, %r0, 1;")

    def test_divergence_is_refused(self):
        with self.assertRaisesRegex(executor.Unsupported, "diverge"):
            self.run_warp("setp.lt.u32 %p0, %r0, 7; @%p0 bra $L1; $L1: mov.b32 %r1, 0;")

    def test_shifts_past_the_width_clamp(self):
        shift = "shl.b32 %r2, %r0, 4; mov.b32 %r3, -256; shr.{} %r1, %r3, %r2;"
        self.assertEqual(self.run_warp(shift.format("s32")).tolist(), [-256] + [-1] * 31)
        self.assertEqual(self.run_warp(shift.format("u32")).tolist(), [-256, 0xFFFF] + [0] * 30)


if __name__ == "__main__":
    absltest.main()
