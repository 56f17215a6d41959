"""Small random workspaces, under a random mix of runs, failures, kills and repeats."""

import os
import random
from types import SimpleNamespace

import pytest

from fabric_assets_tests.support.team import T

pytestmark = pytest.mark.slow
DAYS = ["2026-03-01", "2026-03-02", "2026-03-03"]
FIRST_SEED = int(os.environ.get("TEST_SEED", 0))
ACTIONS = 14


class Model:
    """T0 appends its day's number. Each other table is the sum of some earlier ones, plus one."""

    def __init__(self, team, pick):
        self.team = team
        self.pick = pick
        self.inputs = {f"t{n}": pick.sample([f"t{m}" for m in range(n)], min(n, pick.randint(1, 2))) for n in range(1, 5)}  # fmt: skip
        self.tables = ["t0", *self.inputs]
        self.last_run = None
        load = f"pl.DataFrame({{'n': [int(day[-1])]}}).write_delta('{T}t0', mode='append')"
        self._notebook("t0", load, parameters="day = ''")
        for table, inputs in self.inputs.items():
            total = " + ".join(
                f"pl.read_delta('{T}{name}')['n'].sum()" for name in inputs
            )
            self._notebook(table, f"pl.DataFrame({{'n': [{total} + 1]}}).write_delta('{T}{table}', mode='overwrite')")  # fmt: skip
        (team.workspace.path / "s.yaml").write_text(
            "columns: {n: {checks: {greater_than: 0}}}"
        )
        checked = {f"bronze.{pick.choice(self.tables)}": "s.yaml"}
        team.configure(
            notebooks={"T0": {"day_parameter": "day"}}, checks=checked
        )

    def _notebook(self, table, code, **options):
        team = self.team
        before = team.failing(f"fail {table}")
        after = team.killing(f"kill {table}")
        team.notebook(table.upper(), before, code, after, **options)

    def with_switch(self, kind, action):
        switch = f"{kind} {self.pick.choice(self.tables)}"
        self.team.set(switch)
        action()
        self.team.set(switch, False)

    def run(self, *tables):
        self.last_run = self.team.run(*tables, day=self.pick.choice(DAYS))

    def run_again(self):
        if self.last_run:
            from_failure = (
                not self.last_run.success and self.pick.random() < 0.7
            )
            self.last_run = self.team.run_again(
                self.last_run, from_failure=from_failure
            )

    def act(self):
        team = self.team
        day = self.pick.choice(DAYS)
        actions = {
            "run": self.run,
            "run one": lambda: self.run(self.pick.choice(self.tables)),
            "fail": lambda: self.with_switch("fail", self.run),
            "kill": lambda: self.with_switch("kill", lambda: team.command_apart("run", "--resume", "--to", day)),
            "re-execute": self.run_again,
            "backfill": lambda: team.command("run", "--from", DAYS[0], "--to", DAYS[-1]),
            "resume": lambda: team.command("run", "--resume"),
            "checks": lambda: team.run_checks(day),
        }  # fmt: skip
        name = self.pick.choice(list(actions))
        actions[name]()
        return name

    def snapshot(self):
        folder = self.team.onelake.path / "bronze/Tables"
        logs = {
            t: sorted(folder.glob(f"{t}/_delta_log/*.json"))
            for t in self.tables
        }
        written = {
            table: log[-1].stat().st_mtime_ns
            for table, log in logs.items()
            if log
        }
        return SimpleNamespace(written=written, statuses=self.team.statuses())


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 4))
def test_a_green_table_is_right_and_the_ui_status_and_the_gate_agree(
    lasting_team, seed
):
    team = lasting_team
    model = Model(team, random.Random(seed))
    done = []
    before = model.snapshot()
    for _ in range(ACTIONS):
        done.append(model.act())
        now = model.snapshot()
        loaded = team.column("t0") or []
        assert len(set(loaded)) == len(loaded), done

        for table, inputs in model.inputs.items():
            status = now.statuses[table.upper()]
            is_in_sync = all(
                now.written.get(name, 0) < now.written.get(table, 0)
                for name in inputs
            )
            if status == "succeeded" and is_in_sync:
                assert team.column(table) == [
                    sum(sum(team.column(n)) for n in inputs) + 1
                ], done
            shown = {"succeeded": ["passed"], "failed": ["ERROR"], "waiting": ["WARN"], "never": [None, "WARN"]}  # fmt: skip
            assert team.shown(table) in shown[status], (table, done)

            # The gate: nothing is built on what was red before the action and still is.
            if now.written.get(table) != before.written.get(table):
                for name in inputs:
                    was_and_is = (
                        before.statuses[name.upper()],
                        now.statuses[name.upper()],
                    )
                    is_untouched = now.written.get(name) == before.written.get(
                        name
                    )
                    assert not (
                        is_untouched
                        and set(was_and_is) <= {"failed", "waiting"}
                    ), done
        before = now
    assert before.written, done
