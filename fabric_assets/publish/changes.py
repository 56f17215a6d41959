"""What differed between an attempt at a day and what was published before it."""

import json
from collections.abc import Iterator, Sequence

from fabric_assets.publish.attempts import Attempt, StoredFile
from fabric_assets.publish.restoring import restored_number


def changes(
    day: str,
    attempt: Attempt,
    earlier: Sequence[Attempt],
) -> list[str]:
    """Names each file and setting in which a load differs from the one that was published.

    After a restore, that is the load whose rows were restored. While nothing is
    published, it is the last load that read the input. `earlier` is all of the day's
    attempts before this one.
    """
    if not _has_read_input(day, attempt):
        return []
    published = [one for one in earlier if one.days[day].status == "succeeded"]
    if published:
        before = _load_behind(day, published[-1], earlier)
    else:
        before = next(
            (one for one in reversed(earlier) if _has_read_input(day, one)),
            None,
        )

    if before is None:
        return list(_of_files(day, attempt, None))
    if attempt.settings is None or before.settings is None:
        is_same = (
            before.days[day].input_version == attempt.days[day].input_version
        )
        return [
            f"input: {'the same' if is_same else 'changed'}; 0.1.0 recorded no more",
        ]

    differences = [
        *_of_files(day, attempt, before),
        *_of_settings(attempt, before),
    ]
    if differences:
        return differences
    if published and _has_another_total(day, attempt, [before, published[-1]]):
        return ["no recorded file or setting explains the new total"]
    return ["the same files and settings"]


def input_files(day: str, attempt: Attempt | None) -> dict[str, StoredFile]:
    """The files that the attempt noted as the day's input, by their paths."""
    if attempt is None:
        return {}
    version = attempt.days[day].input_version or ""
    return {file.path: file for file in attempt.inputs.get(version, ())}


def _has_read_input(day: str, attempt: Attempt) -> bool:
    return attempt.action == "load" and bool(attempt.days[day].input_version)


def _load_behind(
    day: str,
    attempt: Attempt,
    attempts: Sequence[Attempt],
) -> Attempt | None:
    """The load that first made the rows which this attempt published, if it is on record."""
    if attempt.action == "load":
        return attempt
    record = attempt.days[day]
    if number := restored_number(record):
        sources = list(attempts[number - 1 : number])
    else:
        sources = [
            one
            for one in attempts
            if one.days[day].source_attempt == record.source_attempt
        ]
    if not sources or sources[0].id >= attempt.id:
        return None
    return _load_behind(day, sources[0], attempts)


def _has_another_total(
    day: str,
    attempt: Attempt,
    others: Sequence[Attempt],
) -> bool:
    record = attempt.days[day]
    if record.status != "succeeded":
        return False
    return any(
        other.days[day].figures.totals != record.figures.totals
        for other in others
    )


def _of_files(
    day: str,
    attempt: Attempt,
    before: Attempt | None,
) -> Iterator[str]:
    old = input_files(day, before)
    new = input_files(day, attempt)
    for name in sorted(old.keys() | new.keys()):
        if name not in new:
            yield f"file gone: {name}"
        elif name not in old:
            label = "new file" if before else "file"
            yield f"{label}: {name}, {new[name].size:,} bytes"
        elif old[name] != new[name]:
            saved = f"saved {new[name].modified:%Y-%m-%d %H:%M} UTC"
            yield (
                f"file changed: {name}, {old[name].size:,} to {new[name].size:,} bytes,"
                f" {saved}"
            )
    if (
        before
        and old == new
        and before.days[day].input_version != attempt.days[day].input_version
    ):
        yield (
            "a file was replaced by one of the same size and time"
            if new
            else "the input changed"
        )


def _of_settings(attempt: Attempt, before: Attempt) -> Iterator[str]:
    old = _settings_and_options(before)
    new = _settings_and_options(attempt)
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            yield f"{name}: {_shown(old.get(name))} to {_shown(new.get(name))}"


def _settings_and_options(attempt: Attempt) -> dict[str, object]:
    options = {
        "force": attempt.forced or None,
        "rejects allowed": attempt.max_rejected or None,
    }
    return {**(attempt.settings or {}), **options}


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
