"""Writes the tiny checkpoints and the golden values in this folder, with transformers.

pip install torch==2.13.0 transformers==5.27.1 && python tests/data/make_golden.py
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4}, {"rope_type": "linear", "factor": 4.0}),
    "llama3": ("llama", {"tie_word_embeddings": True}, LLAMA3 | ORIGINAL),
    "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "qwen2": ("qwen2", {}, {"rope_type": "yarn", "factor": 4.0} | ORIGINAL),
    "qwen3": ("qwen3", {"head_dim": 16}, {}),
    "mistral": ("mistral", {"head_dim": 12, "sliding_window": None}, {}),
}
MESSAGES = [{"role": "user", "content": "\nExplain in two sentences why the sky is blue."}]


def tiny(name, family, settings, rope):
    torch.manual_seed(0)
    shape = {
        "vocab_size": 48,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | rope,
    }
    config = transformers.AutoConfig.for_model(family, **(shape | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for label, weight in model.named_parameters():
        weight.normal_(1.0 if "norm" in label else 0.0, 0.25)
        weight.copy_(weight.bfloat16())  # Exact in the 16 bits that it is stored in.
    tokens = torch.randint(48, (1, 200))
    logits = model(tokens).logits[0, ::8]
    model.bfloat16().save_pretrained(
        HERE / name, max_shard_size="20KB" if name == "qwen2" else "1GB"
    )
    np.savez(HERE / name / "golden.npz", tokens=tokens.numpy(), logits=logits.numpy())


def smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    text = " ".join(f"The square of {n} is {n * n}." for n in range(52))
    tokens = tokenizer(text).input_ids
    logits = model(torch.tensor([tokens])).logits[0, ::25, ::192]
    chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    prompt = chat["input_ids"][0].tolist()
    answer = model.generate(**chat, do_sample=False, max_new_tokens=40)[0, len(prompt) :]
    np.savez(HERE / "smollm2.npz", tokens=np.int32(tokens), logits=logits.numpy())
    golden = {"text": text, "messages": MESSAGES, "prompt": prompt, "answer": answer.tolist()}
    (HERE / "smollm2.json").write_text(json.dumps(golden) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        for name, settings in FAMILIES.items():
            tiny(name, *settings)
        smollm2()
