"""Writes the tiny checkpoints and the golden values in this folder, with transformers.

pip install torch==2.13.0 transformers==5.27.1 lm_eval==0.4.13 accelerate
python tests/data/make_golden.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import harness_cases
import local_tasks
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
WINDOW = {"sliding_window": 24}
LONG_ROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.2, 3.0, 9.0]}
LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
MINISTRAL = {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 8}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.21}
GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 1.5}
GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 4}
GRANITE_4 |= {"shared_intermediate_size": 24, "position_embedding_type": "rope"}
# These have several kinds of layer, or of sequence, so they get more values: see `tiny`.
LONG_CONTEXT = {
    "gemma3": (
        "gemma3_text",
        WINDOW
        | {
            "num_hidden_layers": 4,
            "sliding_window_pattern": 3,
            "head_dim": 16,
            "query_pre_attn_scalar": 24,
        },
        LOCAL | {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}},
    ),
    "phi3": ("phi3", ORIGINAL, LONG_ROPE),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "tie_word_embeddings": False}, {}),
    "olmo3": (
        "olmo3",
        WINDOW | {"num_hidden_layers": 4},
        LOCAL
        | {"full_attention": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0} | ORIGINAL},
    ),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 8}, {}),
    "mistral_window": ("mistral", WINDOW, {}),
    "ministral": ("ministral", WINDOW | MINISTRAL, {}),
    "granite": ("granite", GRANITE | {"mlp_bias": True}, {}),
    "granite4": ("granitemoehybrid", GRANITE | GRANITE_4 | {"attention_bias": True}, {}),
    "qwen2_window": ("qwen2", QWEN_WINDOW, {}),
}
MESSAGES = [{"role": "user", "content": "\nExplain in two sentences why the sky is blue."}]


def exact_angles(rotary, args, rounded):
    """A hook for Gemma, whose norms here have a gain of 2. With that, the float32 rounding of
    transformers' angles moves its logits by 1.3e-4, which is more than the tests allow."""
    _, positions, kind = args
    rope, size = rotary.config.rope_parameters[kind], rotary.config.head_dim
    radians = rope["rope_theta"] ** -(torch.arange(0, size, 2).double() / size)
    angles = positions[..., None] * radians.repeat(2) / rope.get("factor", 1)
    exact = angles.cos().float(), angles.sin().float()
    torch.testing.assert_close(exact, rounded, atol=3e-5, rtol=0)
    return exact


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
    if name in LONG_CONTEXT:
        shape |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        shape |= {"rope_parameters": rope} if "full_attention" in rope else {}
    config = transformers.AutoConfig.for_model(family, **(shape | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for label, weight in model.named_parameters():
        weight.normal_(1.0 if "norm" in label else 0.0, 0.2 if name in LONG_CONTEXT else 0.25)
        weight.copy_(weight.bfloat16())  # Exact in the 16 bits that it is stored in.
    if name == "gemma3":
        model.model.rotary_emb.register_forward_hook(exact_angles)
    tokens = torch.randint(48, (1, 200))
    golden = {"tokens": tokens, "logits": model(tokens).logits[0, ::8]}
    if name in LONG_CONTEXT:  # Under LongRoPE, a prefix's logits are not those of the whole.
        golden["lasts"] = torch.stack(
            [model(tokens[:, :n]).logits[0, -1] for n in (60, 64, 65, 200)]
        )
        golden["greedy"] = model.generate(tokens[:, :60], do_sample=False, max_new_tokens=12)[
            0, 60:
        ]
    model.bfloat16().save_pretrained(
        HERE / name, max_shard_size="20KB" if name == "qwen2" else "1GB"
    )
    if name == "qwen3_moe":
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder, save_original_format=False)
            shutil.copy(f"{folder}/model.safetensors", HERE / "qwen3_moe_stacked.safetensors")
    np.savez(HERE / name / "golden.npz", **{k: x.numpy() for k, x in golden.items()})


def gemma_modules():
    """The names under which PEFT looks for adapters, without and with the model for images."""
    text = transformers.AutoConfig.from_pretrained(HERE / "gemma3")
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1}
    both = transformers.Gemma3Config(text_config=text, vision_config=vision)
    found = {}
    for config in (text, both):
        modules = transformers.AutoModelForCausalLM.from_config(config).named_modules()
        found[config.model_type] = [name for name, _ in modules if name.endswith("_proj")]
    (HERE / "gemma3_modules.json").write_text(json.dumps(found) + "\n")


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


def harness():
    import lm_eval.models.huggingface

    found = {"cases": {}, "runs": {}}
    texts = harness_cases.requests("loglikelihood_rolling", harness_cases.TEXTS)
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in harness_cases.CASES.items():
            folder = harness_cases.write_checkpoint(Path(scratch, name), case.files)
            arguments = {"dtype": "float32", "device": "cpu"} | case.arguments
            model = lm_eval.models.huggingface.HFLM(str(folder), **arguments)
            found["cases"][name] = harness_cases.answers(model)
            # The one departure: a whole text is scored after the prefix token alone.
            model.add_bos_token = False
            found["cases"][name]["rolling_after_one"] = model.loglikelihood_rolling(texts)
        folder = harness_cases.write_checkpoint(Path(scratch, "runs"))
        tasks = local_tasks.write(Path(scratch))
        for name, (arguments, options) in local_tasks.RUNS.items():
            arguments = f"pretrained={folder},dtype=float32,{arguments}"
            found["runs"][name] = local_tasks.summary(
                local_tasks.run("hf", arguments, tasks, **options)
            )
    (HERE / "harness.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        for name, settings in (FAMILIES | LONG_CONTEXT).items():
            tiny(name, *settings)
        gemma_modules()
        smollm2()
        harness()
