"""The order of activities, loops, branches, variables and child pipelines."""

import os
import random

import pytest

from fabric_assets.errors import SettingsError
from fabric_assets_tests.support.workspaces import activity, call, logical_id

CONDITIONS = ["Succeeded", "Failed", "Skipped", "Completed", "Failed Skipped"]


def passing(name, after=()):
    return activity(name, "Wait", after, waitTimeInSeconds=0)


def failing(name, after=(), message="no"):
    return activity(name, "Fail", after, message=message, errorCode="1")


def setting(variable, value, after=(), kind="SetVariable"):
    return activity(
        f"Set {variable}", kind, after, variableName=variable, value=value
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_follow_the_outcome_rule(run, seed):
    rng = random.Random(f"{os.environ.get('TEST_SEED')}{seed}")
    for _ in range(60):
        needs = {}
        status = {}
        activities = []
        for name in "abcdef"[: rng.randint(1, 6)]:
            earlier = rng.sample(
                list(needs), min(len(needs), rng.randint(0, 2))
            )
            needs[name] = {one: rng.choice(CONDITIONS) for one in earlier}
            own = rng.choice(["Succeeded", "Succeeded", "Failed", "Skipped"])
            made = (failing if own == "Failed" else passing)(name, needs[name])
            if own == "Skipped" or rng.random() < 0.2:
                made |= {"state": "Inactive", "onInactiveMarkAs": own}
            activities.append(made)
            is_due = all(
                status[one]
                in condition.replace("Completed", "Succeeded Failed")
                for one, condition in needs[name].items()
            )
            status[name] = own if is_due else "Skipped"

        def is_good(name, needs=needs, status=status):
            if status[name] == "Skipped":
                return all(map(is_good, needs[name]))
            return status[name] == "Succeeded"

        leaves = [
            name
            for name in needs
            if not any(name in other for other in needs.values())
        ]
        result = run(*rng.sample(activities, len(activities)))
        assert {one.name: one.status for one in result.activities} == status
        assert (result.status == "Succeeded") == all(map(is_good, leaves))


def test_a_failed_turn_is_named_and_does_not_stop_the_others(run):
    stop = activity("If", "IfCondition", expression="@equals(item(), 'b')", ifTrueActivities=[failing("Stop")])  # fmt: skip
    keep = setting("seen", "@item()", ["If"], "AppendVariable")
    loop = activity(
        "Each", "ForEach", items="@split('a,b,c', ',')", activities=[stop, keep]
    )
    after = setting("text", "@join(variables('seen'), '')", {"Each": "Failed"})
    result = run(loop, after, variables={"seen": "Array", "text": "String"})
    assert result["Set text"].output["value"] == "ac"
    assert result["Each"].failure == "P/Stop (item 2 of 3, b) failed: no"
    assert result.status == "Succeeded"


def test_until_switch_and_a_childs_return_value(run, team):
    returned = [{"key": "twice", "value": {"type": "Expression", "content": "@mul(pipeline().parameters.n, 2)"}}]  # fmt: skip
    give = activity(
        "Give", "SetVariable", setSystemVariable=True, value=returned
    )
    team.workspace.pipeline("Child", give, n=0)
    child = {"pipeline": {"referenceName": logical_id("Child")}, "parameters": {"n": "@variables('n')"}}  # fmt: skip
    body = [
        activity("Call", "ExecutePipeline", **child),
        setting(
            "n",
            "@add(activity('Call').output.pipelineReturnValue.twice, 1)",
            ["Call"],
        ),
    ]
    loop = activity(
        "Loop",
        "Until",
        expression="@greater(variables('n'), 5)",
        activities=body,
    )
    cases = [{"value": "7", "activities": [passing("Seven")]}]
    switch = activity("Which", "Switch", ["Loop"], on="@variables('n')", cases=cases, defaultActivities=[failing("Other")])  # fmt: skip
    result = run(loop, switch, variables={"n": "Integer"})
    assert [one.output["value"] for one in result.runs_of("Set n")] == [1, 3, 7]
    assert result["Seven"].status == result.status == "Succeeded"


def test_an_endless_loop_or_call_is_refused_and_a_waiting_loop_times_out(run):
    endless = activity(
        "Loop", "Until", expression="@false", activities=[passing("Pause")]
    )
    with pytest.raises(SettingsError, match="not ended after 1,000 turns"):
        run(endless)
    with pytest.raises(SettingsError, match="deep in each other"):
        run(
            activity(
                "Again",
                "ExecutePipeline",
                pipeline={"referenceName": logical_id("P")},
            )
        )
    pause = activity("Pause", "Wait", waitTimeInSeconds=60)
    waiting = activity("Loop", "Until", expression="@false", activities=[pause], timeout="0.00:05:00")  # fmt: skip
    assert len(run(waiting).runs_of("Pause")) == 5


def test_a_notebook_is_retried_timed_out_and_given_its_types(run, team):
    first = "mark = '/lakehouse/default/Files/tried'\nis_first = not os.path.exists(mark)\nopen(mark, 'w')\nassert not is_first"  # fmt: skip
    team.notebook("N", first, "notebookutils.notebook.exit(repr([n, on]))")
    team.notebook("Slow", "import time; time.sleep(60)")
    given = {
        "n ": {"value": "@string(4)", "type": "int"},
        "on": {"value": "false", "type": "bool"},
    }
    flaky = activity(
        "N", "TridentNotebook", notebookId=logical_id("N"), parameters=given
    )
    result = run(flaky | {"policy": {"retry": 1}}, call("Slow") | {"policy": {"timeout": "0.00:00:01"}})  # fmt: skip
    assert result["N"].output["result"]["exitValue"] == "[4, False]"
    assert "time limit" in result["Slow"].error


def test_what_needs_fabric_stops_the_run_whatever_handles_it(run, team):
    script = activity("Log", "Script")
    use = setting(
        "id", "@string(activity('Log').output.id)", {"Log": "Completed"}
    )
    with pytest.raises(
        SettingsError, match=r"P/Log stopped the run\. It runs a script"
    ):
        run(script, use, variables={"id": "String"})
    team.configure(local={"skip": ["L*"]})
    with pytest.raises(SettingsError, match=r"output of P/Log\. Give that"):
        run(script, use, variables={"id": "String"})
    team.configure(local={"outputs": {"P/Log": {"id": 5}}})
    assert (
        run(script, use, variables={"id": "String"})["Set id"].output["value"]
        == "5"
    )
