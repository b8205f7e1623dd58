"""Small tasks for lm-evaluation-harness, and runs of them."""

import json
from pathlib import Path

RECORDS = [
    {"text": "on a clear day the sky is", "choices": [" blue", " made of tin"]},
    {"text": "every autumn she sells", "choices": [" honey", " shoes"]},
]
GENERATE = {
    "output_type": "generate_until",
    "doc_to_text": "text",
    "doc_to_target": "{{choices[0]}}",
    "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
}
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
    "local_generate": GENERATE,
    "local_prefixed": GENERATE | {"gen_prefix": "it is"},
}
# A model's arguments, and the harness's.
RUNS = {
    "plain": ("add_bos_token=False", {}),
    "chat": (
        "add_bos_token=False,enable_thinking=False,trust_remote_code=True,batch_size=1",
        {"apply_chat_template": True, "num_fewshot": 1, "system_instruction": "be brief"},
    ),
}


def load(**_):
    import datasets

    return {"test": datasets.Dataset.from_list(RECORDS)}


def write(folder, tasks=TASKS):
    """A task's functions, such as its `custom_dataset`, start with `!function`."""
    (folder / "source.py").write_text(Path(__file__).read_text())
    for name, task in tasks.items():
        usual = {"task": name, "test_split": "test", "custom_dataset": "!function source.load"}
        entries = task if "group" in task else usual | task
        lines = [
            f"{key}: {x if str(x).startswith('!function') else json.dumps(x)}"
            for key, x in entries.items()
        ]
        (folder / f"{name}.yaml").write_text("\n".join(lines))
    return folder


def run(model, arguments, folder, **options):
    import lm_eval
    import lm_eval.tasks

    manager = lm_eval.tasks.TaskManager(include_path=str(folder), include_defaults=False)
    options |= {"task_manager": manager, "torch_random_seed": None, "bootstrap_iters": 0}
    return lm_eval.simple_evaluate(model, arguments, tasks=list(TASKS), device="cpu", **options)


def summary(results):
    """What does not depend on the machine or the kind of model, as JSON holds it."""
    about = ("tokenizer_pad_token", "tokenizer_eos_token", "tokenizer_bos_token")
    found = {name: results[name] for name in (*about, "eot_token_id", "max_length")}
    found["parameters"] = results["config"]["model_num_parameters"]
    for name in TASKS:
        found[name] = [[x["arguments"], x["filtered_resps"]] for x in results["samples"][name]]
    return json.loads(json.dumps(found))
