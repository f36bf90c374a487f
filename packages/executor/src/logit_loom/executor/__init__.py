"""Resident workers: their contract, a mailbox for one behind a queue, and pools of them."""

from .buffers import Input, Output
from .cluster import RayPool
from .executor import Executor
from .job import Job
from .mailbox import Mailbox
from .pool import Factory, LocalPool, Outcome, Pool, WorkerLost
from .processes import ProcessPool
from .receipts import Cleanup, JobFailed, JobReceipt
from .requests import Request, Response

__all__ = [
    "Cleanup",
    "Executor",
    "Factory",
    "Input",
    "Job",
    "JobFailed",
    "JobReceipt",
    "LocalPool",
    "Mailbox",
    "Outcome",
    "Output",
    "Pool",
    "ProcessPool",
    "RayPool",
    "Request",
    "Response",
    "WorkerLost",
]
