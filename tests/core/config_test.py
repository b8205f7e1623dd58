from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig


class ConfigTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"rule": "max"}, "rule must be"),
        ({"step": 0}, "step must be"),
        ({"step": 33}, "step must be"),
        ({"step": 2.0}, "step must be"),
        ({"step": True}, "step must be"),
        ({"theta": float("nan")}, "theta must be"),
        ({"theta": "10"}, "theta must be"),
        ({"budget": 0}, "budget must be"),
        ({"budget": 1}, "budget must be"),
        ({"theta": 10, "budget": 0.01}, "not both"),
        ({"probes": 9}, "probes must be"),
        ({"probes": True}, "probes must be"),
    )
    def test_refuses(self, settings, message):
        with self.assertRaisesRegex(ValueError, message):
            AnchorConfig(**settings)

    def test_paper(self):
        self.assertEqual(AnchorConfig.paper(), AnchorConfig(rule="mean", theta=12, step=16))

    def test_prints_the_limit_that_applies(self):
        self.assertEqual(
            repr(AnchorConfig()), "AnchorConfig(rule='variance', budget=0.015, step=4)"
        )
        self.assertIn("theta=12.0", str(AnchorConfig(rule="mean")))
        self.assertIn("theta=0.0", str(AnchorConfig(theta=0)))
        config = AnchorConfig(theta=9, probes=0)
        self.assertEqual(eval(repr(config)), config)


if __name__ == "__main__":
    absltest.main()
