"""Which tasks a job has. The first is the chief, which trains; the others only prepare its input."""

import json
import os
from typing import Any

from modelzoo.errors import InputError
from modelzoo.estimator.framework import tf


class CSSlurmClusterResolver(tf.distribute.cluster_resolver.SlurmClusterResolver):
    """Reads the variables that `srun` sets. Outside a Slurm step it gives one local task."""

    def __init__(self, port_base: int = 23111, rpc_layer: str = "grpc") -> None:
        self.rpc_layer, self._gpus_per_task, rank, hosts = rpc_layer, 0, 0, {"localhost": 1}
        if "SLURM_STEP_NODELIST" in os.environ:
            try:
                rank, hosts, tasks = (
                    self._resolve_own_rank(),
                    self._resolve_task_configuration(),
                    self._resolve_num_tasks(),
                )
            except (RuntimeError, ValueError) as error:
                raise InputError(f"Slurm's variables cannot be read: {error} Start the job with srun.") from error
            if tasks != sum(hosts.values()) or not 0 <= rank < tasks:
                raise InputError(
                    f"Slurm's variables disagree: task {rank} of {tasks}, on {hosts}. Start the job with srun."
                )
        # TensorFlow's own layout needs a GPU for each task, and sorts node10 before node9, which Slurm does not.
        self._addresses = [f"{host}:{port_base + slot}" for host, slots in hosts.items() for slot in range(slots)]
        self.task_type, self.task_id = ("worker", rank - 1) if rank else ("chief", 0)

    def cluster_spec(self) -> Any:
        chief, *workers = self._addresses
        return tf.train.ClusterSpec({"chief": [chief]} | ({"worker": workers} if workers else {}))


def current_cluster() -> tuple[Any, str, int]:
    """From `TF_CONFIG`, which scripts often fill from the resolver, or else from Slurm."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if config.get("cluster"):
            cluster = tf.train.ClusterSpec(config["cluster"])
            cluster.task_address("chief", 0)
            return cluster, config["task"]["type"], int(config["task"]["index"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"TF_CONFIG needs a cluster with a chief, and a task with a type and an index: {error!r}."
        ) from error
    resolver = CSSlurmClusterResolver()
    return resolver.cluster_spec(), *resolver.get_task_info()
