"""Observers get exact bytes, so a character that is split across tokens arrives whole."""

from logit_loom.transforms import Event, Observers

seen = bytearray()


def collect(event: Event) -> None:
    seen.extend(event.piece)


def stop_at_thread(event: Event) -> bool:
    return "🧵".encode() in seen


observers = Observers([collect, stop_at_thread])
for position, piece in enumerate([b"a ", b"\xf0\x9f", b"\xa7", b"\xb5", b" never seen"]):
    if observers.notify(Event(token=position, piece=piece, position=position)):
        print(f"stopped at position {position} with {bytes(seen)!r}")
        break
