"""A whole backend in one file: the reference, as a host callback, for head size 8."""

import jax
import numpy as np

from anchor_jax.backends import Backend
from anchor_jax.core import bits
from anchor_jax.core.tasks import Attended, AttendOnStripes, Select
from anchor_jax.testing import reference


class Toy(Backend):
    def objection(self, dtype, head_dim, target):
        return None if head_dim == 8 else f"takes head size 8, got {head_dim}"

    def select(self, task, plan):
        def on_host(task):
            kept = np.zeros(shape, bool)
            for b, n, _, head in _heads(task, plan):
                limits = (None, task.limit[b, n]) if plan.by_budget else (task.limit[b, n], None)
                kept[b, n, : len(head.groups())] = head.select(plan.rule, *limits, plan.probes)
            return kept

        shape = (len(task.query), task.query.shape[2], plan.groups, task.key.shape[1])
        return bits.pack(_call(on_host, jax.ShapeDtypeStruct(shape, bool), task))

    def attend(self, task, plan):
        def on_host(task, kept):
            out, lse = (np.zeros(x.shape, x.dtype) for x in results)
            for b, n, kv, head in _heads(task, plan):
                rows = slice(len(head.query))
                found = head.attend(task.value[b, :, kv], kept[b, n], plan.summaries)
                out[b, rows, n], lse[b, rows, n] = found
            return out, lse

        if isinstance(task, AttendOnStripes):
            words = task.words
        else:
            words = self.select(Select(task.query, task.key, *task[3:]), plan)
        results = (
            jax.ShapeDtypeStruct(task.query.shape, task.query.dtype),
            jax.ShapeDtypeStruct(task.query.shape[:3], np.float32),
        )
        kept = bits.unpack(words, task.key.shape[1])
        return Attended(
            *_call(on_host, results, AttendOnStripes(*task[:4], words), kept), bits.count(words)
        )


def _call(function, results, *arguments):
    return jax.pure_callback(lambda *x: function(*jax.device_get(x)), results, *arguments)


def _heads(task, plan):
    where = {"q_offset": task.mask.start, "key_value_seq_lengths": task.mask.stop}
    where |= {"segment_ids": task.mask.segments, "local_window_size": task.mask.sliding_window}
    where |= {"scale": plan.scoring.scale, "logits_soft_cap": plan.scoring.cap}
    if getattr(task, "sink_logits", None) is not None:
        where["sink_logits"] = task.sink_logits[0]
    return reference.heads(task.query, task.key, plan.step, **where)
