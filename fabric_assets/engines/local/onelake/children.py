"""`notebookutils.notebook`: leaving a notebook, and running others, one at a time."""

import ctypes
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any, NoReturn

from fabric_assets.engines.local import debugger, isolation
from fabric_assets.engines.local.cells import NotebookExit
from fabric_assets.engines.local.onelake.addresses import WORKSPACE_ID
from fabric_assets.engines.local.onelake.context import Record
from fabric_assets.engines.local.onelake.refusal import unsupported

# Takes a notebook's name, its arguments, its caller's context, and what to call before
# each cell.
RunChild = Callable[[str, Mapping[str, Any], Record, Callable[[], None]], str]

_DEFAULT_SECONDS = 90
_POLL_SECONDS = 0.1
_STOPPING_SECONDS = 10  # for a child that has passed its time limit
_EARLIER_VALUE = re.compile(r"@activity\('(.+)'\)\.exitValue\(\)")


class RunMultipleFailedException(Exception):
    def __init__(self, message: str, result: Mapping[str, Any]) -> None:
        super().__init__(message)
        self.result = result


class _TimeIsUp(BaseException):
    """Raised within a child, which cannot catch it as an Exception."""


@dataclass(frozen=True)
class Notebooks:
    """`notebookutils.notebook`, with its own names for methods and arguments."""

    _run: RunChild
    _cancel_spark_jobs: Callable[[], None]
    _context: Callable[[], Record]  # of the notebook that calls

    def exit(self, value: object) -> NoReturn:
        raise NotebookExit(str(value))

    def run(
        self,
        path: str,
        timeout_seconds: int = _DEFAULT_SECONDS,
        arguments: Any = None,
        workspace: str = "",
        workspaceId: str = "",
    ) -> str:
        self._require_own(workspace or workspaceId)
        return self._run_within(
            timeout_seconds,
            path,
            arguments or {},
            is_per_cell=False,
        )

    def _require_own(self, workspace: str | None) -> None:
        if workspace and workspace not in (
            WORKSPACE_ID,
            self._context().currentWorkspaceName,
        ):
            unsupported(f"a notebook of the workspace {workspace}")

    def _run_within(
        self,
        seconds: float,
        name: str,
        arguments: Mapping[str, Any],
        *,
        is_per_cell: bool,
    ) -> str:
        ending: Future[str] = Future()
        parent = self._context()
        started = time.monotonic()

        def before_cell() -> None:
            nonlocal started
            if is_per_cell:
                started = time.monotonic()

        def run() -> None:
            try:
                ending.set_result(
                    self._run(name, arguments, parent, before_cell),
                )
            except BaseException as error:
                ending.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        while not wait([ending], _POLL_SECONDS).done:
            is_overdue = seconds and time.monotonic() - started > seconds
            if is_overdue and not debugger.has_stopped():
                self._stop(thread)
                raise TimeoutError(
                    f"The notebook {name} passed its time limit of {seconds} s.",
                )
        thread.join()
        return ending.result()

    def _stop(self, thread: threading.Thread) -> None:
        """Raises an exception within a child's thread.

        It arrives only when the thread next runs Python, so Spark's work is cancelled.
        """
        identity = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            identity,
            ctypes.py_object(_TimeIsUp),
        )
        self._cancel_spark_jobs()
        thread.join(_STOPPING_SECONDS)
        if thread.is_alive():
            isolation.spent_because.append("a child notebook did not stop")

    def validateDAG(self, dag: Any) -> bool:
        _in_order(dag)
        return True

    def runMultiple(self, dag: Any, config: Any = None) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for activity in _in_order(dag):
            dependencies = activity.get("dependencies") or ()
            if any(results[name]["exception"] for name in dependencies):
                failure = RuntimeError("A notebook that it depends on failed.")
                results[activity["name"]] = {
                    "exitVal": "",
                    "exception": failure,
                }
            else:
                results[activity["name"]] = self._run_activity(
                    activity,
                    results,
                )
        for result in results.values():
            if result["exception"]:
                raise RunMultipleFailedException(
                    str(result["exception"]),
                    results,
                )
        return results

    def _run_activity(
        self,
        activity: dict[str, Any],
        results: dict[str, Any],
    ) -> dict[str, Any]:
        def filled(value: Any) -> Any:
            earlier = _EARLIER_VALUE.fullmatch(str(value))
            return results[earlier[1]]["exitVal"] if earlier else value

        self._require_own(activity.get("workspace"))
        path = activity.get("path", activity["name"])
        given = activity.get("args") or {}
        arguments = {name: filled(value) for name, value in given.items()}
        seconds = activity.get("timeoutPerCellInSeconds", _DEFAULT_SECONDS)
        failure = None
        for _ in range(activity.get("retry", 0) + 1):
            try:
                value = self._run_within(
                    seconds,
                    path,
                    arguments,
                    is_per_cell=True,
                )
            except Exception as error:
                failure = error
            else:
                return {"exitVal": value, "exception": None}
        return {"exitVal": "", "exception": failure}


def _in_order(dag: Any) -> list[dict[str, Any]]:
    """Returns a DAG's activities, each after those that it depends on.

    Raises for a name that is used twice, a dependency on none, and a cycle.
    """
    if isinstance(dag, dict):
        activities = dag["activities"]
    else:
        activities = [
            {"name": str(number), "path": name}
            for number, name in enumerate(dag)
        ]
    counts = Counter(activity["name"] for activity in activities)
    for name, count in counts.items():
        if count > 1:
            raise ValueError(f"Two activities are named {name}.")
    by_name = {activity["name"]: activity for activity in activities}
    needs = {
        name: activity.get("dependencies") or ()
        for name, activity in by_name.items()
    }
    for dependencies in needs.values():
        for name in dependencies:
            if name not in by_name:
                raise ValueError(f"No activity is named {name}.")
    return [by_name[name] for name in TopologicalSorter(needs).static_order()]
