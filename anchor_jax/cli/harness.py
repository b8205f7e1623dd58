"""Run tasks of lm-evaluation-harness, such as ruler and longbench.

It needs the lm-eval extra, and no PyTorch. The harness downloads each task's data.
"""

import argparse
import contextlib
import importlib
import json
import sys

from anchor_jax.cli import options
from anchor_jax.models.runtime import prompts
from anchor_jax.models.tokenizer import has_template


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = options.positive(int)
    parser.add_argument("--tasks", nargs="+", required=True, metavar="TASK")
    parser.add_argument("--include-path", metavar="DIR", help="a folder with tasks of your own")
    parser.add_argument(
        "--tokens", type=count, nargs="+", metavar="N", help="RULER's lengths (4096)"
    )
    parser.add_argument("--limit", type=count, metavar="N", help="examples of each task (all)")
    parser.add_argument("--num-fewshot", type=int, metavar="N", help="(the task's own)")
    parser.add_argument("--dense", action="store_true", help="prefill with dense attention")
    options.add_template(parser)
    options.add_json(parser)
    options.add_model(parser)


def run(args: argparse.Namespace) -> None:
    harness = importlib.import_module("anchor_jax.evaluation.harness")  # Says what to install.
    import lm_eval.tasks

    config, tokenizer = options.inspect_model(args)
    prompts.check_fits(config, max(args.tokens or [1]))
    metadata = {"pretrained": args.model} | (
        {"max_seq_lengths": args.tokens} if args.tokens else {}
    )
    manager = lm_eval.tasks.TaskManager(include_path=args.include_path, metadata=metadata)
    if unknown := [name for name in args.tasks if name not in manager.all_tasks]:
        raise ValueError(f"the harness has no task {unknown[0]!r}; `lm-eval ls tasks` lists them")
    is_chat = not args.raw and has_template(tokenizer)
    if args.template_variables and not is_chat:
        raise ValueError("no chat template is used, so nothing reads --template-variables")
    model = options.load_model(args)
    with contextlib.redirect_stdout(sys.stderr):
        results = lm_eval.simple_evaluate(
            harness.HarnessModel(
                model, tokenizer, dense=args.dense, template_variables=args.template_variables
            ),
            tasks=args.tasks,
            task_manager=manager,
            limit=args.limit,
            num_fewshot=args.num_fewshot,
            apply_chat_template=is_chat,
            log_samples=False,
            torch_random_seed=None,
        )
    setting = "dense" if args.dense else options.flags(args)
    if args.json:
        about = {"model": args.model, "dtype": model.dtype.name, "attention": setting}
        found = {name: results[name] for name in ("results", "versions", "n-samples")}
        options.print_json(about | json.loads(json.dumps(found, default=float)))
    else:
        print(f"{args.model}, {options.precision(model)}; {setting}\n")
        print(lm_eval.utils.make_table(results))
