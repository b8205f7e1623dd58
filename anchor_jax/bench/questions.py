"""The time to the first token of a first and of a second question about one document."""

import statistics

from anchor_jax.bench.rows import Row
from anchor_jax.models import Conversation, Llama, Tokenizer
from anchor_jax.system import progress

DOCUMENT_TOKENS = 6000
_QUESTIONS = ("What is this document about?", "Name one statement that it describes.")


def run(model: Llama, tokenizer: Tokenizer, tokens: list[int], repeats: int) -> Row:
    """One row of results. Each answer has up to 16 tokens, and a first round compiles."""
    seconds: list[list[float]] = [[] for _ in _QUESTIONS]
    for _ in progress.bar(range(1 + repeats), "Timing"):
        conversation = Conversation(model, tokenizer, document=tokenizer.decode(tokens))
        for times, question in zip(seconds, _QUESTIONS, strict=True):
            clock = progress.Stopwatch()
            # This call finds the first token.
            pieces = conversation.stream(question, max_new_tokens=16, labels=False)
            times.append(clock.seconds)
            list(pieces)
    first, second = (statistics.median(times[1:]) for times in seconds)
    return {"tokens": len(tokens), "first_seconds": first, "second_seconds": second}
