"""Generation that shares the prefill of prompts which start alike, and changes no answer by it."""

from anchor_jax.models import Llama
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.generation import Generation
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.prefix import Prefix, body_of, chunk_for, common_start
from anchor_jax.models.runtime.request import Request


def capacity_for(model: Llama, prompt: list[int], request: Request) -> int:
    """Of the cache. Only requests of one capacity share anything."""
    needed = prompts.bucket(len(prompt) + request.max_new_tokens)
    return min(needed, model.config.max_position_embeddings)


class Answerer:
    """Each answer is, bit for bit, that of its request alone.

    Rounding depends on shapes, so a request alone decides the capacity and the size of a chunk.
    A prompt's *body* is its whole chunks before the dense last block, and runs a chunk at a call.
    What such a call computes depends on the tokens up to its end and on nothing else, so the
    chunks that two bodies start with are all that is reused.
    """

    def __init__(self, model: Llama) -> None:
        self.model = model
        self._prefix = Prefix(model)
        self._body: list[int] = []  # Of the latest prompt.

    def stream(self, prompt: list[int], request: Request) -> Generation:
        """It ends the generation before it."""
        capacity = capacity_for(self.model, prompt, request)
        chunk = chunk_for(self.model, capacity)
        if capacity != self._prefix.prefill.max_length:
            self._prefix = Prefix(self.model, Prefill(max_length=capacity, chunk_size=chunk))
        body = body_of(prompt, chunk)

        shared = common_start(self._prefix.tokens[: len(self._body)], body) // chunk * chunk
        if shared <= (self.model.config.rope.switch or 0):
            shared = 0  # LongRoPE computes the rows before its switch again, once it is crossed.
        self._prefix.read(body[:shared])  # Only cuts.
        self._body = body
        for end in range(shared + chunk, len(body) + 1, chunk):
            self._prefix.read(body[:end])
        return self._prefix.generate(prompt, request)
