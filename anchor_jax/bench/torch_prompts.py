"""Times transformers' batched `generate` on the job that `prompts.py` sends as JSON.

Another Python runs this file. It tries two batch sizes, since a smaller batch of like lengths has
less padding, and prints the faster one's time and answers.
"""

import itertools
import json
import os
import statistics
import sys
import time

import torch
import transformers

BATCH_SIZES = (64, 16)


def answers_to(
    model: transformers.PreTrainedModel,
    prompts: list[list[int]],
    batch_size: int,
    max_new_tokens: int,
    stop_tokens: list[int],
) -> list[list[int]]:
    settings = transformers.GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=stop_tokens or None,
        pad_token_id=0,
    )
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    answers: list[list[int]] = [[] for _ in prompts]
    for first in range(0, len(order), batch_size):
        members = order[first : first + batch_size]
        width = len(prompts[members[-1]])
        ids = torch.zeros((len(members), width), dtype=torch.long)
        mask = torch.zeros_like(ids)
        for slot, index in enumerate(members):  # Padded on the left, as `generate` needs.
            ids[slot, -len(prompts[index]) :] = torch.tensor(prompts[index])
            mask[slot, -len(prompts[index]) :] = 1
        out = model.generate(ids, attention_mask=mask, generation_config=settings)
        for index, new in zip(members, out[:, width:].tolist(), strict=True):
            answers[index] = list(itertools.takewhile(lambda x: x not in stop_tokens, new))
    return answers


@torch.no_grad()
def main() -> None:
    job = json.load(sys.stdin)
    name = os.path.expanduser(job["name"])
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=job["dtype"])
    answers_to(model, job["prompts"][:4], 4, 2, [])  # Reads the weights in.

    results = []
    for batch_size in BATCH_SIZES:
        seconds = []
        for _ in range(job["repeats"]):
            start = time.perf_counter()
            answers = answers_to(
                model, job["prompts"], batch_size, job["max_new_tokens"], job["stop_tokens"]
            )
            seconds.append(time.perf_counter() - start)
        results.append((statistics.median(seconds), batch_size, answers))
    fastest, batch_size, answers = min(results)
    print(json.dumps({"seconds": fastest, "batch_size": batch_size, "answers": answers}))


if __name__ == "__main__":
    main()
