"""A small executor whose every step can be made to fail."""

from logit_loom.core import Document
from logit_loom.executor import Executor


class Join(Document, frozen=True):
    FORMAT = "test/join"
    glue: str = "-"


class Tally(Document, frozen=True):
    FORMAT = "test/tally"
    OUTSIDE_DIGEST = ("run",)
    parts: int
    run: int


class Joiner(Executor[Join]):
    """Writes its inputs joined, and that backwards. ``during`` runs between the two."""

    def __init__(self, during=lambda job: None, cleaning=lambda: None):
        super().__init__(Join)
        self.during, self.cleaning, self.log = during, cleaning, []

    def perform(self, plan, job):
        self.log.append("perform")
        job.attach(Tally(len(job.inputs), len(self.log)))
        joined = plan.glue.encode().join(job.inputs[name] for name in sorted(job.inputs))
        job.stage("joined", joined)
        self.during(job)
        job.stage("backwards", bytearray(joined[::-1]))

    def clean_up(self):
        self.log.append("clean_up")
        self.cleaning()
        return {"scratch": 1}

    def unload(self):
        self.log.append("unload")


def raising(error):
    def hook(*_):
        raise error

    return hook
