"""Taking back what a request did to a model."""

import sys
from collections.abc import Callable

from logit_loom.core import Poisoned


def undo(failure: str, call: Callable[[], object]) -> None:
    """For a ``finally``. If the call fails, nobody knows what is left in the model."""
    earlier = sys.exception()
    try:
        call()
    except Exception as error:
        if isinstance(earlier, Poisoned):  # The error that poisoned it is the one to tell.
            raise earlier from earlier.__cause__
        poisoned = Poisoned(f"{failure}: {error}")
        poisoned.partial = getattr(earlier, "partial", None)
        raise poisoned from error
