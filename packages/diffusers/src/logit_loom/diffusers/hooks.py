"""Forward hooks that come off together."""

from collections.abc import Callable
from typing import Any


class Hooks:
    def __init__(self) -> None:
        self._handles: list[Any] = []

    def add(self, module: Any, hook: Callable[..., object], **options: bool) -> None:
        self._handles.append(module.register_forward_hook(hook, **options))

    def remove(self) -> None:
        """None is forgotten until all are off, so a second call finishes an interrupted one."""
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
