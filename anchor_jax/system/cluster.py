"""The processes that run one command together."""

import contextlib
import hashlib
import os
import sys
from typing import NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

_SILENT_SECONDS = 30  # After which a process is taken for dead, and the others end.
_joined = False


def join(address: str | None, count: int | None, number: int | None) -> None:
    """By these settings, or by JAX's and Slurm's in the environment. With none, does nothing."""
    global _joined
    address = address or os.environ.get("JAX_COORDINATOR_ADDRESS")
    is_slurm = "SLURM_STEP_NODELIST" in os.environ and os.environ.get("SLURM_NTASKS", "1") != "1"
    if not (address or is_slurm):
        if (count, number) != (None, None):
            raise ValueError("--num-processes and --process-id need --coordinator HOST:PORT")
        return
    if count is not None and number is not None and not 0 <= number < count:
        raise ValueError(f"--process-id must be from 0 and below {count}, got {number}")
    if address and ":" not in address:
        raise ValueError(f"the coordinator must be HOST:PORT, got {address}")
    try:
        jax.distributed.initialize(
            address, count, number, heartbeat_timeout_seconds=_SILENT_SECONDS
        )
    except ValueError as error:
        raise ValueError(f"{error} Give --num-processes and --process-id.") from error
    _joined = jax.process_count() > 1
    if _joined and jax.default_backend() == "cpu":
        # A process that loaded its program from the cache deadlocks with one that compiled it, in
        # Gloo's collectives. Only the first process writes that cache, so any second run would.
        jax.config.update("jax_enable_compilation_cache", False)
        # Gloo greets each peer on descriptor 1, which would spoil the results there.
        sys.stdout = os.fdopen(os.dup(1), "w", 1, sys.stdout.encoding, sys.stdout.errors)
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)


def is_joined() -> bool:
    return _joined


def check_hidden_gpus(wanted: int) -> None:
    """Under Slurm or Open MPI, JAX gives a task only the GPU that has its number on its node."""
    if not _joined or jax.default_backend() != "gpu" or wanted <= jax.device_count():
        return
    is_restricted = jax.config.values["jax_cuda_visible_devices"] != "all"
    if is_restricted and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        raise ValueError(
            f"--mesh has {wanted} devices, and there are {jax.device_count()}, because JAX gives "
            "each task of a Slurm or MPI job one GPU. Start a task for each GPU, as with srun "
            "--ntasks-per-node=8, or list each task's GPUs, as with JAX_LOCAL_DEVICE_IDS=0,1,2,3"
        )


def is_first() -> bool:
    """Whether this process prints and writes."""
    return not _joined or jax.process_index() == 0


def from_first(text: str) -> str:
    """The first process's text, in every process."""
    if not _joined:
        return text
    data = np.frombuffer(text.encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    # All processes must give one shape, and powers of two keep the compiles few.
    padded = np.resize(np.append(data, np.uint8(0)), 1 << size.bit_length())
    received = np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8)
    return received[:size].tobytes().decode()


def check_same(data: bytes, name: object) -> None:
    """Each process reads its own copy of a file, and uses only its own share of the tokens."""
    if _joined:
        own = np.frombuffer(hashlib.sha256(data).digest(), np.uint8)
        digests = multihost_utils.process_allgather(own)  # [processes, 32]
        if (digests != digests[0]).any():
            raise ValueError(f"{name} is not the same for every process")


def abandon(status: int) -> NoReturn:
    """A normal exit would wait for the others, which may be waiting for this one."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
