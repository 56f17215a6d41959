"""How a job's tables and notebooks become Dagster's assets."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import dagster as dg

from fabric_assets.checks.rules import SCHEMA, TableRules
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import Place
from fabric_assets.project.job import Job
from fabric_assets.project.manifest import ItemEntry
from fabric_assets.project.steps import Step, reachable
from fabric_assets.steps.dataset import check_translation

WRITTEN = "written"
USUAL = "looks_usual"

Translate = Callable[[dg.AssetSpec, str], dg.AssetSpec]
Subject = Place | Step  # a notebook that owns no table is an asset itself

_PROMISES = {
    WRITTEN: "The notebook's last run finished a write to the table.",
    USUAL: "It has rows, its usual columns and count, and no column that is all null.",
    SCHEMA: "The rows pass the schema under `checks`.",
}
_MOST_CODE_SHOWN = 20_000  # characters. Each of a notebook's tables has a copy


def plain(name: str) -> str:
    """As Dagster wants the name of a step or a group."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def _as_code(text: object) -> str:
    """Descriptions are Markdown, and names are the user's text."""
    return "`{}`".format(" ".join(str(text).replace("`", "").split()))


def _group_of(place: Place) -> str:
    """A lakehouse's name, with the schema unless that is the default one."""
    schemas = [name for name in place.key[1:-1] if place.is_table and name != "dbo"]
    return plain("_".join([place.lakehouse, *schemas])).lower()


class Specs:
    def __init__(
        self,
        job: Job,
        checked: Iterable[Place],
        partitions: dg.PartitionsDefinition[str],
        translate: Translate,
    ) -> None:
        self._job = job
        self._partitions = partitions
        self._translate = translate
        self._taken: set[str] = set()
        self.made: dict[Subject, dg.AssetSpec] = {}  # by the job's notebooks, in their order
        self.outside: dict[Place | str, dg.AssetSpec] = {}  # an item is there by its path
        self.subjects: dict[Step, list[Subject]] = defaultdict(list)

        for item in job.run_first:
            about = f"The {item.type} {_as_code(item.name)}, which runs first on Fabric."
            self._add_item(item, "pipelines", about, "azure")
        for place in job.inputs:
            self._add_input(place)
        for step in job.steps:
            self._add_step(step)
        for table in sorted(job.logs, key=str):
            self._add_place(table, "A log that several notebooks write. Nothing waits for it.")
        for table in checked:
            if table not in self.made and table not in self.outside:
                self._add_input(table)
        for model in job.manifest.models:
            tables = [t for t in model.tables if t in self.made or t in self.outside]
            if tables:
                self._add_item(model, "semantic_models", "A semantic model.", "powerbi", tables)

    def key(self, subject: Subject | str) -> dg.AssetKey:
        if isinstance(subject, Step) or (isinstance(subject, Place) and subject in self.made):
            return self.made[subject].key
        return self.outside[subject].key

    def keys_of(self, step: Step) -> list[dg.AssetKey]:
        return [self.key(subject) for subject in self.subjects[step]]

    def checks(self, table: Place, rules: TableRules, *, is_apart: bool) -> list[dg.AssetCheckSpec]:
        """In a step of their own, they wait for the other tables that they look at, if they can."""
        specs = [self.check(table, SCHEMA)] if rules.schema is not None else []
        owner = self._job.owners.get(table)
        readers = [step for step in self._job.steps if table in step.reading.tables("read")]
        later = reachable([owner] if owner else readers, self._job.followers.__getitem__)
        for rule in rules.rules:
            others = [t for t in rule.other_tables if t in self.made and is_apart]
            earlier = [t for t in others if self._job.owners[t] not in later]
            specs.append(self.check(table, rule.name, _as_code(rule.title), earlier))
        return specs

    def check(
        self, table: Place, name: str, about: str = "", after: Iterable[Place] = ()
    ) -> dg.AssetCheckSpec:
        made = self.made.get(table)
        with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
            return dg.AssetCheckSpec(
                name,
                asset=self.key(table),
                description=about or _PROMISES[name],
                additional_deps=list(map(self.key, after)),
                blocking=name != USUAL,
                partitions_def=made.partitions_def if made else None,
            )

    def _new_key(self, parts: Iterable[str]) -> dg.AssetKey:
        """Dagster makes a step's output of each key, so each must give a name of its own."""
        key = dg.AssetKey([re.sub(r"[^A-Za-z0-9_.-]", "_", part) for part in parts])
        while key.to_python_identifier() in self._taken:
            key = dg.AssetKey([*key.path[:-1], f"{key.path[-1]}_"])
        self._taken.add(key.to_python_identifier())
        return key

    def _add_item(
        self, item: ItemEntry, group: str, about: str, kind: str, after: Iterable[Place] = ()
    ) -> None:
        spec = dg.AssetSpec(
            self._new_key([group, item.name]),
            deps=map(self.key, after),
            description=about,
            group_name=group,
            kinds={kind},
        )
        self.outside[item.path] = self._translate(spec, f"{group}.{item.name}")

    def _add_input(self, place: Place) -> None:
        copying = [
            pipeline
            for pipeline in self._job.manifest.pipelines
            if any(map(place.overlaps, pipeline.copies_to))
            and pipeline.name not in self._job.pipelines
        ]
        for pipeline in copying:
            if pipeline.path not in self.outside:
                self._add_item(pipeline, "pipelines", "A pipeline that copies data in.", "azure")
        about = f"{_as_code(place)}, which the job does not write."
        self._add_place(place, about, [pipeline.path for pipeline in copying])

    def _add_place(self, place: Place, about: str, after: Iterable[str] = ()) -> None:
        parts = place.key if place.is_table else (place.lakehouse.lower(), *place.path.split("/"))
        spec = dg.AssetSpec(
            self._new_key(parts),
            deps=map(self.key, after),
            description=about,
            group_name=_group_of(place),
            kinds={"deltalake" if place.is_table else "file"},
        )
        self.outside[place] = self._translate(spec, ".".join(parts))

    def _add_step(self, step: Step) -> None:
        subjects: list[Subject] = [*self._job.owned_by(step)]
        description = self._description(step)
        for subject in subjects or [step]:
            self.made[subject] = self._made(step, subject, description)
            self.subjects[step].append(subject)

    def _description(self, step: Step) -> str:
        project = self._job.project
        if step.is_pipeline:
            return f"From the pipeline {_as_code(step.name)}."
        heading = f"From the notebook {_as_code(step.name)}."
        try:
            cells = project.folder.notebook(project.item(step.entry.path)).code_cells
        except SettingsError:  # its run says why
            return heading
        own_cells = (cell for cell in cells if cell.origin.startswith(f"{step.name}, "))
        code = "\n\n".join(f"# {cell.origin}\n{cell.code}" for cell in own_cells)
        if len(code) > _MOST_CODE_SHOWN:
            code = f"{code[:_MOST_CODE_SHOWN]}\n# The rest is left out here."
        fence = "`" * max(3, 1 + max(map(len, re.findall("`*", code))))
        return f"{heading}\n\n{fence}python\n{code}\n{fence}"

    def _made(self, step: Step, subject: Subject, description: str) -> dg.AssetSpec:
        folder = self._job.project.folder.path / step.entry.path
        file = next(folder.glob("*-content.*"), folder)
        kind = "pipeline" if step.is_pipeline else "notebook"
        with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
            link = dg.LocalFileCodeReference(file_path=str(file), label=step.name)
            links = dg.CodeReferencesMetadataValue(code_references=[link])
        metadata = {kind: step.entry.path, "dagster/code_references": links}
        if isinstance(subject, Place):
            name, parts, group = str(subject), subject.key, _group_of(subject)
            metadata["dagster/table_name"] = name
        else:
            name, parts, group = step.name, (f"{kind}s", step.name), f"{kind}s"
        spec = dg.AssetSpec(
            self._new_key(parts),
            deps=list(dict.fromkeys(self._deps(step, subject))),
            description=description,
            group_name=group,
            code_version=step.code_version,
            partitions_def=self._partitions if step in self._job.daily_steps else None,
            kinds={"deltalake", kind} if isinstance(subject, Place) else {kind},
            skippable=True,
            metadata=metadata,
        )
        return check_translation(spec, self._translate(spec, name))

    def _deps(self, step: Step, subject: Subject) -> Iterator[dg.AssetKey]:
        """What feeds the table. What feeds none of the notebook's tables counts for all of them."""
        job, effects = self._job, step.reading.effects
        owned = job.owned_by(step)
        own_sources = {source for e in effects if e.place == subject for source in e.sources}
        all_sources = {source for e in effects if e.place in owned for source in e.sources}
        for place in step.reading.places("read"):
            if place in all_sources and place not in own_sources:
                continue
            owner = job.owners.get(place)
            is_made_earlier = owner is step and place in own_sources and place in self.made
            if (
                place in self.outside
                or is_made_earlier
                or place in step.after.get(owner or step, ())
            ):
                yield self.key(place)
        for earlier, tables in step.after.items():
            is_read = any(job.owners.get(table) is earlier for table in tables)
            if not is_read:
                yield from self.keys_of(earlier)
        for item, waiting in job.run_first.items():
            if step in waiting:
                yield self.key(item.path)
