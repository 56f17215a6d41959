"""pdb in the worker, whose terminal is its parent's."""

import pdb
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

# Shows a prompt, and gives a line, or None if nobody is there.
Ask = Callable[[str], str | None]


class _Terminal:
    """Collects what pdb prints, and shows it when pdb next waits for a command."""

    ask: Ask
    was_used = False

    def __init__(self) -> None:
        self._printed = ""

    def write(self, text: str) -> None:
        self._printed += text

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        prompt = self._printed
        self._printed = ""
        _Terminal.was_used = True
        line = _Terminal.ask(prompt)
        _Terminal.was_used = line is not None
        return f"{'continue' if line is None else line}\n"


def _debugger() -> pdb.Pdb:
    terminal: Any = _Terminal()
    return pdb.Pdb(stdin=terminal, stdout=terminal, nosigint=True, readrc=False)


def connect(ask: Ask) -> None:
    """Makes `breakpoint()` stop at the user's terminal."""
    _Terminal.ask = ask
    sys.breakpointhook = lambda *args, **options: _debugger().set_trace(
        sys._getframe(1),
    )


def has_stopped() -> bool:
    """Whether someone has used the debugger here, so that no time limit should hurry them."""
    return _Terminal.was_used


def stop_at(trace: TracebackType, message: str) -> None:
    """Opens the debugger in the last frame of `trace`."""
    debugger = _debugger()
    debugger.message(message)
    debugger.reset()
    debugger.interaction(None, trace)
