"""The sparse-reward tasks of the CRL and CIM papers. Importing this package registers them with Gymnasium."""

from sb3_explore.envs.priors import PRIORS
from sb3_explore.envs.registration import TASKS, register_tasks
from sb3_explore.envs.sparse_reward import SparseReward

__all__ = ["PRIORS", "TASKS", "SparseReward"]

register_tasks()
