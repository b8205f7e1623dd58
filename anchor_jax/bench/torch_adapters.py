"""Times a step of transformers with peft, on the job that `adapters.py` sends as JSON.

Another Python runs this file. It prints the step's time, memory and loss; or `null`, as soon as it
holds more than the job's `most_bytes`, before the system would kill it or another process.
"""

import json
import os
import resource
import statistics
import sys
import threading
import time

import peft
import torch
import transformers

WARM_UP_TOKENS = 128


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def give_up_over(most_bytes: int) -> None:
    while peak_bytes() <= most_bytes:
        time.sleep(0.02)
    print(json.dumps(None), flush=True)
    os._exit(0)


def step(model: torch.nn.Module, tokens: list[int]) -> float:
    ids = torch.tensor([tokens])
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.item()


def main() -> None:
    job = json.load(sys.stdin)
    threading.Thread(target=give_up_over, args=[job["most_bytes"]], daemon=True).start()
    name = os.path.expanduser(job["name"])
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=job["dtype"])
    if job["recomputes_every"]:
        model.gradient_checkpointing_enable(every_n_layers=job["recomputes_every"])
    adapters = peft.LoraConfig(r=job["rank"], lora_alpha=job["rank"], target_modules="all-linear")
    model = peft.get_peft_model(model, adapters).train()
    step(model, job["tokens"][:WARM_UP_TOKENS])  # Reads the weights in.

    seconds = []
    for _ in range(job["repeats"]):
        start = time.perf_counter()
        loss = step(model, job["tokens"])
        seconds.append(time.perf_counter() - start)
    found = {"seconds": statistics.median(seconds), "process_bytes": peak_bytes(), "loss": loss}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
