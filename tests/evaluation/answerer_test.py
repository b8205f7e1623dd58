from unittest import mock

import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.evaluation.answerer import Answerer
from anchor_jax.models import Llama, generate
from anchor_jax.models.runtime.generation import finished
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.request import Request
from tests import support

THETA, BUDGET = AnchorConfig(theta=4.0, step=1), AnchorConfig(budget=0.9, step=1, probes=0)


def answer(answerer, prompt):
    """Its tokens and their log-probabilities; and how many of the prompt's tokens ran."""
    request = Request.checked(answerer.model, None, max_new_tokens=4, stop_tokens=())
    with mock.patch.object(Prefill, "schedule", autospec=True, side_effect=Prefill.schedule) as run:
        done = finished(answerer.stream(prompt, request))
    return (done.tokens, done.logprobs), sum(int(x.args[3][0]) for x in run.call_args_list)


class AnswererTest(parameterized.TestCase):
    def check(self, model, prompts, tokens_run):
        shared, ran = Answerer(model), []
        for prompt in prompts:
            found, count = answer(shared, prompt)
            self.assertEqual(found, answer(Answerer(model), prompt)[0])
            ran.append(count)
        self.assertEqual(ran, tokens_run)

    @parameterized.parameters(THETA, BUDGET)
    @pytest.mark.slow
    def test_whole_chunks_are_shared_and_move_no_bit(self, setting):
        model = Llama.from_pretrained(support.tiny_folder(), "float32", setting)
        first, other = support.random_tokens(2, 1000).tolist()
        prompts = [
            first,
            first,
            first[:700] + other[:250],  # It parts inside a chunk of 256.
            first[:600],  # Its dense end was sparse in the prompt before.
            first[:900],  # And here the reverse.
            first[:100],  # Another capacity.
        ]
        self.check(model, prompts, [1000, 232, 438, 344, 644, 100])
        (tokens, _), _ = answer(Answerer(model), first)
        self.assertEqual(tokens, generate(model, [first], max_new_tokens=4, stop_tokens=()))

    @pytest.mark.slow
    def test_rows_before_the_switch_of_long_rope_are_not_shared(self):
        overrides = {"max_position_embeddings": 1024, "original_max_position_embeddings": 600}
        overrides["rope_parameters"] = {
            "rope_type": "longrope",
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
            "original_max_position_embeddings": 600,
        }
        model = Llama.from_pretrained(support.tiny_folder(), "float32", THETA, None, overrides)
        first = support.random_tokens(1000).tolist()
        self.check(model, [first, first[:950], first[:560]], [1000, 182, 560])


if __name__ == "__main__":
    absltest.main()
