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
    parser.add_argument(
        "--limit", type=count, metavar="N", help="examples of each task, and of each length (all)"
    )
    parser.add_argument("--num-fewshot", type=int, metavar="N", help="(the task's own)")
    parser.add_argument("--dense", action="store_true", help="prefill with dense attention")
    parser.add_argument(
        "--confirm-run-unsafe-code",
        "--confirm_run_unsafe_code",
        action="store_true",
        help="allow tasks that run the code which the model writes",
    )
    options.add_template(parser)
    options.add_json(parser)
    options.add_model(parser)


def run(args: argparse.Namespace) -> None:
    # First, since it imports transformers without its advice that PyTorch is missing.
    config, own_tokenizer = options.inspect_model(args)
    harness = importlib.import_module("anchor_jax.evaluation.harness")  # Says what to install.
    import lm_eval

    from anchor_jax.evaluation import harness_loading, harness_tasks

    prompts.check_fits(config, max(args.tokens or [1]))
    is_chat = not args.raw and has_template(own_tokenizer)
    if args.template_variables and not is_chat:
        raise ValueError("no chat template is used, so nothing reads --template-variables")
    checkpoint = harness_loading.Checkpoint.find(args.model, args.revision, "", "config.json")
    tokenizer = harness_loading.load_tokenizer(checkpoint)

    with contextlib.redirect_stdout(sys.stderr):
        tasks = harness_tasks.Tasks.load(args.tasks, tokenizer, args.tokens, args.include_path)
        if tasks.unsafe() and not args.confirm_run_unsafe_code:
            raise ValueError(
                f"task {tasks.unsafe()[0]!r} runs the code that the model writes; "
                "--confirm-run-unsafe-code allows that"
            )
        model = options.load_model(args)
        results = lm_eval.simple_evaluate(
            harness.HarnessModel(
                model, tokenizer, dense=args.dense, chat_template_args=args.template_variables
            ),
            tasks=tasks.roots,
            task_manager=tasks.manager,
            samples=tasks.first_examples(args.limit) if args.limit else None,
            num_fewshot=args.num_fewshot,
            apply_chat_template=is_chat,
            confirm_run_unsafe_code=args.confirm_run_unsafe_code,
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
