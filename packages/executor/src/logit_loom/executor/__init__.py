"""Pools of resident workers."""

from .cluster import RayPool
from .pool import Factory, LocalPool, Outcome, Pool, WorkerLost
from .processes import ProcessPool

__all__ = ["Factory", "LocalPool", "Outcome", "Pool", "ProcessPool", "RayPool", "WorkerLost"]
