"""What a notebook has printed, and which cells it has started, within a cap.

This file also runs on Fabric, so it imports only the standard library.
"""

import threading

MAX_LINES = 1000
MAX_LINE_LENGTH = 1000
# Enough to tell that a line is too long, even once a final "\r" is taken off.
_KEPT_LENGTH = MAX_LINE_LENGTH + 2
PRINTED = "printed"
NOTE = "note"


class Transcript:
    def __init__(self) -> None:
        self.entries: list[tuple[str, str]] = []  # kind and text; it only grows
        self.is_full = False
        self._lines = 0
        self._unfinished = ""
        self._lock = threading.RLock()

    def write(self, text: str) -> None:
        *lines, rest = text.split("\n")
        with self._lock:
            for line in lines:
                self._unfinished += line
                self.end_line()
            unfinished = self._unfinished + rest
            self._unfinished = unfinished[:_KEPT_LENGTH]

    def end_line(self) -> None:
        """Takes in text that was printed without a line break."""
        with self._lock:
            line = self._unfinished.removesuffix("\r")
            self._unfinished = ""
            if self.is_full or not line.strip():
                return
            if self._lines == MAX_LINES:
                self.cut_off(f"{MAX_LINES:,} lines")
                return
            self._lines += 1
            if len(line) > MAX_LINE_LENGTH:
                line = line[:MAX_LINE_LENGTH] + "..."
            self.entries.append((PRINTED, line))

    def cut_off(self, limit: str) -> None:
        if not self.is_full:
            self.is_full = True
            self.entries.append(
                (
                    NOTE,
                    f"The job's output passed {limit}. The rest is not shown.",
                ),
            )

    def start_cell(self, name: str) -> None:
        with self._lock:
            self.end_line()
            self.entries.append((NOTE, f"Running {name}."))
