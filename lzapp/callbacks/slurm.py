"""Identifies a SLURM job across requeues, and requeues it."""

import hashlib
import os
import subprocess
import sys

from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import SLURMEnvironment


def get_job_key(options: object) -> str | None:
    """Return a key for this job and these command `options`, or None outside SLURM.

    The key is the same after a requeue.
    """
    if "SLURM_JOB_ID" not in os.environ:
        return None
    digest = hashlib.blake2b(repr(options).encode(), digest_size=6).hexdigest()
    return f"{os.environ.get('SLURM_CLUSTER_NAME', '')}/{os.environ['SLURM_JOB_ID']}/{digest}"


def get_restart_count() -> int:
    """Return how many times this job has been requeued."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def get_requeue_signal(trainer: Trainer) -> int | None:
    """Return the number of the signal that requests a requeue, or None if that is disabled."""
    cluster = trainer._accelerator_connector.cluster_environment
    if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue:
        return cluster.requeue_signal
    return None


def requeue_job() -> None:
    """Requeue this job with `scontrol`. A failure is printed, not raised."""
    job_id = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # the job id of one task also identifies the whole array
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job_id], check=True, timeout=60)
        print(f"Requeued SLURM job {job_id}.", flush=True)
    except (OSError, subprocess.SubprocessError) as error:
        print(f"lzapp: SLURM job {job_id} could not be requeued: {error}", file=sys.stderr)
