"""A tiny checkpoint, and requests of every kind, for `HFLM` and for `HarnessModel` alike."""

import json
import shutil
import string
from pathlib import Path
from typing import NamedTuple

import tokenizers

HERE = Path(__file__).parent
SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|bot|>"]
MERGES = [("e", "d"), ("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "a"), ("▁", "s")]
MERGES += [("i", "n"), ("e", "r"), ("o", "n"), ("▁", "b"), ("e", "s"), ("a", "n"), ("o", "r")]
VOCABULARY = [*SPECIAL, *string.ascii_lowercase, "▁", "\n", ".", ",", *map("".join, MERGES)]
# As under Qwen3's, an answer that goes on does not start as a new one does. As Gemma 2's, it has
# no system role.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}"
    "{% elif m.role == 'user' %}<|user|>{{ m.content }}\n"
    "{% else %}<|bot|>so, {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|bot|>{{ tone }}"
    "{% if enable_thinking is defined %}{{ 'think' if enable_thinking else 'say' }}{% endif %}"
    "{% endif %}"
)


def write_checkpoint(folder, files=None):
    """The weights of `llama3`, with a tokenizer like Llama 2's.

    `files` has, by a file's name, entries to change; or None, to leave that file out.
    """
    shutil.copytree(HERE / "llama3", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    numbers = {token: n for n, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, MERGES, unk_token="<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "model_max_length": 24}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for name, changes in (files or {}).items():
        if changes is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(
                json.dumps(json.loads((folder / name).read_text()) | changes)
            )
    return folder


class Case(NamedTuple):
    arguments: dict = {}  # noqa: RUF012
    files: dict | None = None


def generating(**entries):
    return Case(files={"generation_config.json": entries})


K = VOCABULARY.index("k")  # The model often says it.
NO_START = {"tokenizer.json": {"post_processor": None}}
CASES = {
    "plain": Case(),
    "max_length": Case({"max_length": 30}),
    "truncation": Case({"truncation": True}),
    "no_start_token": Case({"add_bos_token": False}),
    "tokenizer_adds_none": Case(files=NO_START),
    "start_token_asked_for": Case({"add_bos_token": True}, NO_START),
    "prefix_token_id": Case({"prefix_token_id": 3, "add_bos_token": False}),
    "think_end_string": Case({"think_end_token": "k"}),
    "think_end_id": Case({"think_end_token": str(K)}),
    "thinking": Case({"enable_thinking": True, "think_end_token": K}),
    "no_thinking": Case({"enable_thinking": False}),
    "chat_template_args": Case({"chat_template_args": {"tone": "be kind."}}),
    "rebuilt_tokenizer": Case(
        files={"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}}
    ),
    "repetition_penalty": generating(repetition_penalty=1.5),
    "sampling_that_tasks_turn_off": generating(
        do_sample=True, temperature=5.0, repetition_penalty=1.1
    ),
    "max_new_tokens": generating(max_new_tokens=3),
    "eos_token_id": generating(eos_token_id=[2, K]),
    "eos_of_the_config_alone": Case(files={"config.json": {"eos_token_id": K}}),
    "no_generation_config": Case(
        files={"generation_config.json": None, "config.json": {"repetition_penalty": 1.5}}
    ),
}

STORY = "she keeps bees, and in the autumn she sells their honey."
CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "name a bird"}]
PAIRS = [
    ("the sky is", " blue"),
    ("the sky is ", "made of tin"),
    ("she bake", "d it"),
    ("", "a bird"),
    ("", "<s>a bird"),
    ("<s><|user|>hello<|bot|>", "there"),
    (STORY, " for jam"),
]
TEXTS = [STORY, "a", ""]
SHORT = {"max_gen_toks": 12}
QUESTIONS = [
    ("the sky is", SHORT),
    (STORY, SHORT),
    ("<s><|user|>hello<|bot|>", SHORT),
    ("a bird", {"until": SPECIAL, "max_new_tokens": 12, "num_beams": 1}),
    ("the sky is", {"until": "kg", "max_tokens": 12, "do_sample": False, "temperature": 1}),
    ("on a clear day", SHORT | {"until": ["thv", "iii"]}),
    ("the sky is", SHORT | {"repetition_penalty": 3.0}),
    ("the sky is", SHORT | {"max_length": 14}),
    ("a bird", SHORT | {"temperature": 2.0, "top_k": 1}),
]


def requests(kind, arguments):
    from lm_eval.api.instance import Instance

    return [Instance(kind, {}, x, 0) for x in arguments]


def answers(model):
    """As JSON holds them."""
    chats = [
        model.apply_chat_template(CHAT),
        model.apply_chat_template([*CHAT, {"role": "assistant", "content": "the"}], False),
    ]
    questions = [*QUESTIONS, *((chat, SHORT) for chat in chats)]
    found = {
        "chats": chats,
        "generated": model.generate_until(requests("generate_until", questions)),
        "rolling": model.loglikelihood_rolling(requests("loglikelihood_rolling", TEXTS)),
    }
    if not model.enable_thinking:
        found["scores"] = list(map(list, model.loglikelihood(requests("loglikelihood", PAIRS))))
    return found
