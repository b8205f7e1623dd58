"""Loads the harness's tasks, such that RULER and LongBench run as their authors meant."""

import dataclasses
import importlib
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import lm_eval.tasks
import numpy as np
from lm_eval import defaults
from lm_eval.api.group import Group
from lm_eval.api.task import Task

from anchor_jax.evaluation import harness_loading
from anchor_jax.evaluation.harness_loading import Checkpoint, LibraryTokenizer

_RULER = "lm_eval.tasks.ruler."
_RULER_COMMON = _RULER + "common_utils"
# LongBench's few-shot and code tasks, which its authors give to a chat model as plain text.
_PLAIN = ("trec", "triviaqa", "samsum", "lsht", "lcc", "repobench-p")
_PLAIN_TASKS = {f"longbench_{name}{variant}" for name in _PLAIN for variant in ("", "_e")}

_LENT: dict[str, LibraryTokenizer] = {}


def lend_tokenizer(name: str, tokenizer: LibraryTokenizer) -> None:
    """Makes RULER measure its prompts with `tokenizer` where it is told `name`.

    The harness hands a model's arguments to the tasks, and has no hook between the two. RULER
    would load that name from the hub's main branch, and run any code that comes with it.
    """
    _LENT[name] = tokenizer
    common = vars(importlib.import_module(_RULER_COMMON))
    common["__mtime__"] = Path(common["__file__"]).stat().st_mtime_ns  # Or it is loaded anew.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(_RULER) and "get_tokenizer" in vars(module):
            vars(module)["get_tokenizer"] = _tokenizer_named


def _tokenizer_named(name: str | None) -> LibraryTokenizer:
    if name is None:
        raise ValueError('RULER needs a tokenizer; give the harness metadata={"tokenizer": NAME}')
    if name in _LENT:
        return _LENT[name]
    return harness_loading.load_tokenizer(Checkpoint.find(name, None, "", "tokenizer.json"))


@dataclasses.dataclass(frozen=True)
class Tasks:
    """Loaded tasks, and what `simple_evaluate` needs to run them."""

    manager: lm_eval.tasks.TaskManager
    roots: list[Task | Group]  # Those that no group holds.
    by_name: dict[str, Task]

    @classmethod
    def load(
        cls,
        names: list[str],
        tokenizer: LibraryTokenizer,
        lengths: list[int] | None,
        include_path: str | None,
    ) -> "Tasks":
        """`lengths` are RULER's."""
        with tempfile.TemporaryDirectory() as folder:
            _save_without_code(tokenizer, Path(folder))
            metadata = {"pretrained": folder} | ({"max_seq_lengths": lengths} if lengths else {})
            manager = lm_eval.tasks.TaskManager(include_path=include_path, metadata=metadata)
            if unknown := [name for name in names if name not in manager.all_tasks]:
                raise ValueError(
                    f"the harness has no task {unknown[0]!r}; `lm-eval ls tasks` lists them"
                )
            # As `simple_evaluate` does before it loads them: RULER draws its examples here.
            random.seed(defaults.DEFAULT_RANDOM_SEED)
            np.random.seed(defaults.DEFAULT_OTHER_SEED)
            loaded = manager.load(names)

        for name in loaded["tasks"].keys() & _PLAIN_TASKS:
            _leave_out_template(loaded["tasks"][name])
        if lengths and "ruler" in loaded["groups"]:
            _average_each_length(loaded["groups"]["ruler"], lengths)
        held = {name for members in loaded["group_map"].values() for name in members}
        every = loaded["groups"] | loaded["tasks"]
        return cls(manager, [x for name, x in every.items() if name not in held], loaded["tasks"])

    def unsafe(self) -> list[str]:
        """Those that run what the model writes."""
        return [name for name, task in self.by_name.items() if getattr(task, "UNSAFE_CODE", False)]

    def first_examples(self, count: int) -> dict[str, list[int]]:
        """Of each task; and of each length of RULER, which lists one length after another."""
        return {name: _first_examples(task, count) for name, task in self.by_name.items()}


def _save_without_code(tokenizer: LibraryTokenizer, folder: Path) -> None:
    """Tasks are told of this folder in place of the checkpoint, so none can run its code."""
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens_map}
    settings["chat_template"] = tokenizer.chat_template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _leave_out_template(task: Task) -> None:
    """The harness has only one switch, for all the tasks of a run."""
    build = task.build_all_requests
    plain = {"apply_chat_template": False, "chat_template": None, "tokenizer_name": ""}
    task.build_all_requests = lambda **options: build(**options | plain)


def _average_each_length(ruler: Group, lengths: list[int]) -> None:
    """The harness averages RULER's tasks at 4,096 tokens alone, whether or not that is asked."""
    average = ruler.aggregate_metric_list[0]
    ruler.aggregate_metric_list = [dataclasses.replace(average, metric=str(n)) for n in lengths]


def _first_examples(task: Task, count: int) -> list[int]:
    if getattr(task.config.process_results, "__module__", None) != _RULER_COMMON:
        return list(range(min(count, len(task.eval_docs))))
    chosen: list[int] = []
    seen: Counter[int] = Counter()
    for index, length in enumerate(task.eval_docs["max_length"]):
        seen[length] += 1
        if seen[length] <= count:
            chosen.append(index)
    return chosen
