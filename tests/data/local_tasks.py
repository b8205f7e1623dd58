"""Three small tasks for lm-evaluation-harness, one for each kind of request."""

import json
from pathlib import Path

RECORDS = [
    {
        "text": "The sea is salty. On a clear day the sky is",
        "choices": [" blue", " made of old tin"],
    },
    {"text": "She keeps bees, and every autumn she sells their", "choices": [" honey", " shoes"]},
]
TASKS = {
    "local_choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "target_delimiter": "",
    },
    "local_rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
    },
    "local_generate": {
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
    },
}


def load(**_):
    import datasets

    return {"test": datasets.Dataset.from_list(RECORDS)}


def write(folder):
    (folder / "source.py").write_text(Path(__file__).read_text())
    for name, task in TASKS.items():
        lines = [
            f"{key}: {json.dumps(x)}"
            for key, x in {"task": name, "test_split": "test", **task}.items()
        ]
        (folder / f"{name}.yaml").write_text(
            "\n".join([*lines, "custom_dataset: !function source.load"])
        )
    return folder


def responses(model, arguments, folder):
    import lm_eval
    import lm_eval.tasks

    manager = lm_eval.tasks.TaskManager(include_path=str(write(folder)), include_defaults=False)
    options = {
        "task_manager": manager,
        "device": "cpu",
        "torch_random_seed": None,
        "bootstrap_iters": 0,
    }
    found = lm_eval.simple_evaluate(model, arguments, tasks=list(TASKS), **options)
    return {name: [x["filtered_resps"] for x in found["samples"][name]] for name in TASKS}
