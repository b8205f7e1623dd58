"""Synthetic retrieval tasks in the manner of RULER: facts hidden in a text, at any length."""

import dataclasses
import random
import string
from collections.abc import Callable, Mapping

from anchor_jax.evaluation.cases import Case
from anchor_jax.models import Tokenizer
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.models.runtime.prefix import common_start
from anchor_jax.pallas_kernels.blocks import BLOCK

_NOUNS = (
    *("anchor", "banana", "candle", "dolphin", "emerald", "forest", "guitar", "harbor", "island"),
    *("jungle", "kitten", "lantern", "mountain", "noodle", "ocean", "pencil", "rabbit", "saddle"),
    *("tiger", "umbrella", "violin", "walnut", "yogurt", "zebra"),
)
# For each kind of fact: its question, how its sentence starts, and the answers to draw from.
_FACTS = (
    ("Where was the pilot born?", "The pilot was born in", "Lisbon Nairobi Oslo Manila Quito"),
    ("What color is the boat?", "The boat is painted", "crimson turquoise violet amber indigo"),
    ("What pet has the baker?", "The baker keeps a pet", "ferret parrot iguana tortoise goose"),
    ("What does the nurse play?", "The nurse plays the", "cello banjo trombone harp accordion"),
    ("Who guards the tower?", "The tower's guard is named", "Rupert Dmitri Kenji Pablo Magnus"),
    ("What is in the soup?", "The soup is flavored with", "saffron fennel nutmeg paprika basil"),
    ("What is the crown made of?", "The crown is made of", "copper nickel titanium bronze cobalt"),
    ("When is the fair?", "The fair is held every", "February April August October November"),
    ("What does the judge like?", "The judge's favorite sport is", "fencing rugby archery hockey"),
    ("What does the spy speak?", "The spy speaks fluent", "Finnish Swahili Korean Tamil Turkish"),
    ("What grows in the orchard?", "The orchard is full of", "mango apricot almond lemon walnut"),
    ("Where did the rocket land?", "The rocket landed on", "Neptune Saturn Venus Jupiter Uranus"),
)
_INTRODUCTION = "Some facts are hidden in the following text. Remember them.\n\n"


@dataclasses.dataclass(frozen=True)
class _Question:
    text: str
    lead: str  # The start of the answer, given so that a small model comes to the point.
    answers: list[str]
    depth: float | None = None


type _Document = tuple[list[tuple[float, str]], list[_Question]]  # Facts at depths, and questions.


def _secrets(chance: random.Random, depths: list[float]) -> _Document:
    facts, questions = [], []
    for noun, depth in zip(chance.sample(_NOUNS, len(depths)), depths, strict=True):
        lead, number = f"The secret number of the {noun} is", str(chance.randrange(10**5, 10**6))
        facts.append((depth, f"{lead} {number}."))
        questions.append(
            _Question(f"What is the secret number of the {noun}?", lead, [number], depth)
        )
    return facts, questions


def _needle(chance: random.Random, number: int, count: int) -> _Document:
    # Deepest first, so that each text starts as the one before did.
    return _secrets(chance, [round(1 - number / (count - 1), 3) if count > 1 else 0.5])


def _multi_key(chance: random.Random, *_: int) -> _Document:
    return _secrets(chance, [round((i + chance.random()) / 10, 3) for i in range(10)])


def _facts(chance: random.Random, *_: int) -> _Document:
    """Needles that are nothing like each other. A small model confuses those of `_multi_key`."""
    facts, questions = [], []
    for i, (question, lead, answers) in enumerate(chance.sample(_FACTS, len(_FACTS))):
        depth, answer = (
            round((i + chance.random()) / len(_FACTS), 3),
            chance.choice(answers.split()),
        )
        facts.append((depth, f"{lead} {answer}."))
        questions.append(_Question(question, lead, [answer], depth))
    return facts, questions


def _multi_value(chance: random.Random, *_: int) -> _Document:
    facts, questions = [], []
    for noun in chance.sample(_NOUNS, 4):
        numbers = [str(x) for x in chance.sample(range(1000, 10000), 3)]
        facts += [(chance.random(), f"One secret number of the {noun} is {x}.") for x in numbers]
        lead = f"The three secret numbers of the {noun} are"
        questions.append(
            _Question(f"What are all the secret numbers of the {noun}?", lead, numbers)
        )
    return facts, questions


def _variables(chance: random.Random, *_: int) -> _Document:
    facts, questions = [], []
    for value in map(str, chance.sample(range(10**4, 10**5), 4)):
        names = ["".join(chance.choices(string.ascii_uppercase, k=5)) for _ in range(3)]
        sources, depths = (
            [value, *(f"VAR {x}" for x in names[:-1])],
            sorted(chance.random() for _ in names),
        )
        facts += [(d, f"VAR {n} = {s}") for d, n, s in zip(depths, names, sources, strict=True)]
        lead = f"The three variables that are assigned the value {value} are"
        questions.append(_Question(f"Which variables are assigned the value {value}?", lead, names))
    return facts, questions


@dataclasses.dataclass(frozen=True)
class Task:
    document: Callable[[random.Random, int, int], _Document]
    cases: int  # By default.
    new_tokens: int


TASKS = {
    "needle": Task(_needle, 5, 8),
    "facts": Task(_facts, 12, 5),
    "multi-key": Task(_multi_key, 10, 8),
    "multi-value": Task(_multi_value, 4, 24),
    "variables": Task(_variables, 4, 24),
}


def build(
    name: str,
    tokenizer: Tokenizer,
    filler: str,
    length: int,
    count: int | None,
    raw: bool = False,
    step: int = 4,
    variables: Mapping[str, object] | None = None,
) -> list[Case]:
    """`count` cases of at most `length` tokens, the generated ones included.

    The questions about one text follow each other, so that they can share its prefill. Depths
    span the candidates of the questions' groups, since the sink and the window are always kept.
    """
    task, chance = TASKS[name], random.Random(name)
    count = count or task.cases

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, special_tokens=False)

    def prompt_of(text: str, lead: str = "") -> list[int]:
        return tokenizing.encode_prompt(tokenizer, text, raw, variables or {}, lead)

    # The template's own tokens are what two different prompts start and end with.
    first, second = map(prompt_of, ("A", "Z"))
    opening = first[: common_start(first, second)] + encode(_INTRODUCTION)
    closing = first[len(first) - common_start(first[::-1], second[::-1]) :]
    turn = "" if closing else "\n"
    hay = tokenizing.first_tokens(tokenizer, filler, length + 1, special_tokens=False)
    hay *= length // len(hay) + 1

    cases: list[Case] = []
    while len(cases) < count:
        facts, questions = task.document(chance, len(cases), count)
        needles = [(depth, f"\n{fact}\n") for depth, fact in sorted(facts)]
        endings = [[*encode(f"\n\n{q.text}{turn}"), *closing, *encode(q.lead)] for q in questions]
        fixed = len(opening) + sum(len(encode(x)) for _, x in needles) + max(map(len, endings))
        room = length - fixed - task.new_tokens
        if room < 1:
            raise ValueError(
                f"the {name} task needs at least {length - room + 1} tokens, got {length}"
            )
        before = fixed - max(map(len, endings))  # All but the hay, up to the question.
        window = (before + room) // (step * BLOCK) * step * BLOCK - BLOCK
        low, high = max(BLOCK - len(opening), 0), window - before
        if high <= low:  # So short a prompt has no room among its candidates.
            low, high = 0, room
        text, used = _INTRODUCTION, 0
        for depth, needle in needles:
            at = low + round(depth * (high - low))
            at = _line_end_before(tokenizer, hay, at, max(used, low))
            text, used = text + tokenizer.decode(hay[used:at]) + needle, at
        # The pieces were only counted apart. As one text they may be a few tokens more.
        for end in range(room, used - 8, -8):
            body = text + tokenizer.decode(hay[used : max(end, used)])
            asked = [prompt_of(f"{body}\n\n{q.text}{turn}", q.lead) for q in questions]
            if max(map(len, asked)) + task.new_tokens <= length:
                break
        else:
            raise ValueError(f"the {name} task needs a few more than {length} tokens")
        cases += [
            Case(prompt, q.answers, task.new_tokens, depth=q.depth)
            for q, prompt in zip(questions, asked, strict=True)
        ]
    return cases[:count]


def _line_end_before(tokenizer: Tokenizer, hay: list[int], at: int, earliest: int) -> int:
    nearby = range(at, max(at - 40, earliest), -1)
    return next((i for i in nearby if "\n" in tokenizer.spell(hay[i - 1])), max(at, earliest))
