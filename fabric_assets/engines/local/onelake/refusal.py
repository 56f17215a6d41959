"""Fails a notebook in a way that its `except` cannot hide.

A notebook may catch any exception and write something else instead. So it runs in a
thread of its own, and a refusal never returns to that thread.
"""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar, cast

from fabric_assets.engines.local import isolation
from fabric_assets.errors import DataError, SettingsError

ValueT = TypeVar("ValueT")
_endings: list[queue.Queue[object]] = []
_stopped_threads: set[threading.Thread] = set()
current_cell = [""]


def refuse(reason: str) -> NoReturn:
    """Fails the notebook for this reason, and blocks the calling thread for ever."""
    _stopped_threads.add(threading.current_thread())
    _endings[-1].put(SettingsError(f"{current_cell[0]}: {reason}"))
    while True:
        threading.Event().wait()


def unsupported(feature: str) -> NoReturn:
    refuse(f"Only Fabric can run {feature}.")


@contextmanager
def refusing() -> Iterator[None]:
    """Turns our own errors into refusals, since the notebook must not catch them."""
    try:
        yield
    except (SettingsError, DataError) as error:
        refuse(str(error))


def until_refused(work: Callable[[], ValueT]) -> ValueT:
    """Does the work in a thread, and raises if that, or any thread that it starts, is refused."""
    ending = queue.Queue[object]()

    def run() -> None:
        try:
            ending.put(work())
        except BaseException as error:
            ending.put(error)

    _endings[:] = [ending]
    earlier_threads = set(threading.enumerate())
    own_thread = threading.Thread(target=run, daemon=True)
    own_thread.start()
    result = ending.get()
    started = set(threading.enumerate()) - earlier_threads
    if started & _stopped_threads and started != {own_thread}:
        isolation.spent_because.append(
            "the threads of a refused notebook could go on writing",
        )
    if isinstance(result, BaseException):
        raise result
    return cast(ValueT, result)
