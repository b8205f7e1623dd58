"""What a job's launcher does to the devices that a process sees."""

import argparse
import os
from unittest import mock

import jax
from absl.testing import absltest
from jax._src import distributed

from anchor_jax.cli import options
from anchor_jax.system import cluster

TWO_NODES = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
}


class SlurmTest(absltest.TestCase):
    def join(self, environment):
        """Through JAX's own reading of the environment, with mocks for its network and its GPUs."""
        for kind in ("cuda", "rocm", "oneapi"):
            if (name := f"jax_{kind}_visible_devices") in jax.config.values:
                self.addCleanup(jax.config.update, name, jax.config.values[name])
        self.enter_context(mock.patch.dict(os.environ, environment, clear=True))
        self.enter_context(mock.patch.object(cluster, "_joined", False))
        counts = {"process_count": lambda: 2, "device_count": lambda: 2}
        self.enter_context(mock.patch.multiple(jax, default_backend=lambda: "gpu", **counts))
        with (
            mock.patch.object(distributed, "_jax"),
            mock.patch.object(distributed, "global_state", distributed.State()),
            mock.patch.object(distributed.xla_bridge, "backends_are_initialized", lambda: False),
        ):
            cluster.join(None, None, None)

    def test_one_task_a_node_is_named_as_the_cause(self):
        self.join(TWO_NODES)
        cluster.check_hidden_gpus(2)
        with self.assertRaisesRegex(ValueError, "there are 2, because .*--ntasks-per-node"):
            options.mesh(argparse.Namespace(mesh={"sequence": 2, "model": 8}))

    def test_gpus_that_the_user_listed_are_not_the_launchers_doing(self):
        self.join(TWO_NODES | {"JAX_LOCAL_DEVICE_IDS": "3"})
        self.assertEqual(jax.config.values["jax_cuda_visible_devices"], "3")
        cluster.check_hidden_gpus(16)


if __name__ == "__main__":
    absltest.main()
