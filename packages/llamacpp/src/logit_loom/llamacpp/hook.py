"""The engine's evaluation callback, made safe to write Python in."""

import ctypes
from collections.abc import Callable, Container

from .engine import api, uninterrupted
from .graph import Graph

# Without the last argument, the user data, which would be converted a thousand times a token.
_Callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool)


class Hook:
    """The engine asks about every node, and stops after computing each that is wanted.

    An exception cannot cross the engine, so it is kept until the decode has returned.
    """

    def __init__(self) -> None:
        state = self._state = _State()

        def on_node(address: int, asking: bool) -> bool:
            if asking and not state.begin:
                return address in state.wanted
            return state.call(address, asking)

        self.pointer = ctypes.cast(_Callback(on_node), api.ggml_backend_sched_eval_callback)

    def run(
        self,
        decode: Callable[[], None],
        begin: Callable[[Graph], Container[int]],
        reach: Callable[[int], None],
    ) -> None:
        """Decode. ``begin`` gives the addresses of the nodes at which to call ``reach``."""
        state = self._state
        try:
            with uninterrupted(unless=lambda: state.guarded):
                state.begin, state.reach = begin, reach
                decode()
        finally:
            error, state.error = state.error, None
            state.begin, state.reach, state.wanted = None, None, ()
        if error:
            raise error


class _State:
    __slots__ = ("begin", "error", "guarded", "reach", "wanted")

    def __init__(self) -> None:
        self.begin: Callable[[Graph], Container[int]] | None = None
        self.reach: Callable[[int], None] | None = None
        self.wanted: Container[int] = ()
        self.error: BaseException | None = None
        self.guarded = False

    def call(self, address: int, asking: bool) -> bool:
        try:
            self.guarded = True
            if begin := self.begin:
                self.begin, self.wanted = None, begin(Graph(address))
            elif self.reach:
                self.reach(address)
            self.guarded = False
        except BaseException as error:
            self.guarded = False
            self.begin, self.error, self.wanted = None, error, ()
        return not asking or address in self.wanted
