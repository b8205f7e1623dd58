"""A whole backend in one file: the reference, as a host callback, for head size 8."""

import jax
import numpy as np

from anchor_jax.backends import Backend
from anchor_jax.backends.tasks import Attended, AttendOnStripes, Select
from anchor_jax.core import bits
from anchor_jax.core.stripes import weights_of
from anchor_jax.testing import reference


class Toy(Backend):
    def objection(self, dtype, head_dim, target):
        return None if head_dim == 8 else f"takes head size 8, got {head_dim}"

    def select(self, task, plan):
        def on_host(task):
            weights = np.zeros(shape)
            for b, n, _, head in _heads(task, plan):
                limits = (task.limit[b, n], None)[:: -1 if how.is_sampled else 1]
                weights[b, n, : len(head.groups())] = head.chosen(rule, *limits, how.probes)
            codes = np.where(weights, 1 + np.round(2 * np.log(np.maximum(weights, 1))), 0)
            return np.stack([codes.astype(int) >> i & 1 for i in range(how.planes)], 3) > 0

        how, rule = plan.selection, "variance" if plan.selection.rule.counts_spread else "mean"
        shape = (len(task.query), task.query.shape[2], plan.groups, task.key.shape[1])
        result = jax.ShapeDtypeStruct((*shape[:3], how.planes, shape[3]), bool)
        return bits.pack(_call(on_host, result, task))

    def attend(self, task, plan):
        def on_host(task, kept):
            out, lse = (np.zeros(x.shape, x.dtype) for x in results)
            for b, n, kv, head in _heads(task, plan):
                rows = slice(len(head.query))
                found = head.attend(task.value[b, :, kv], kept[b, n])
                out[b, rows, n], lse[b, rows, n] = found
            return out, lse

        if isinstance(task, AttendOnStripes):
            planes = task.planes
        else:
            planes = self.select(Select(task.query, task.key, *task[3:]), plan)
        groups = np.arange(plan.groups)
        results = (
            jax.ShapeDtypeStruct(task.query.shape, task.query.dtype),
            jax.ShapeDtypeStruct(task.query.shape[:3], np.float32),
        )
        # One group's planes may serve for all, and only the candidates' bits count.
        low, high = task.mask.candidates(plan.step, task.mask.group_starts(plan.step, groups))
        planes &= bits.between(low, high, planes.shape[-1])[:, None, :, None]
        kept = weights_of(planes, task.key.shape[1])
        return Attended(
            *_call(on_host, results, AttendOnStripes(*task[:4], planes), kept),
            (kept > 0).sum(-1, np.int32),
        )


def _call(function, results, *arguments):
    return jax.pure_callback(lambda *x: function(*jax.device_get(x)), results, *arguments)


def _heads(task, plan):
    where = {"q_offset": task.mask.start, "key_value_seq_lengths": task.mask.stop}
    where |= {"segment_ids": task.mask.segments, "local_window_size": task.mask.sliding_window}
    if task.mask.traced_window is not None:
        where["local_window_size"] = int(task.mask.traced_window[0])
    where |= {"scale": plan.scoring.scale, "logits_soft_cap": plan.scoring.cap}
    where["lookahead"] = not plan.selection.is_for_next_group
    if getattr(task, "sink_logits", None) is not None:
        where["sink_logits"] = task.sink_logits[0]
    return reference.heads(task.query, task.key, plan.step, **where)
