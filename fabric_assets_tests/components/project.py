"""A `dg` project in a temporary folder, and the files that the manual shows."""

import asyncio
import importlib
import re

import dagster as dg
import yaml

from fabric_assets_tests.support.shop import ROOT

STAND_IN = "fabric_assets_tests.support.standin.client.StandInResource"
SIGNED_IN = f"attributes:\n  resource: {STAND_IN}\n"
_PAGE = (ROOT / "docs/existing-project.md").read_text()
MANUAL = dict(
    re.findall(
        r"```(?:yaml|python)\n# src/my_project/(\S+)\n(.*?)```", _PAGE, re.S
    )
)
EXAMPLE = (
    "defs/landing/defs.yaml",
    "defs/eu/defs.yaml",
    "defs/scores/defs.yaml",
    "schemas.py",
)
SCORES = (ROOT / "examples/notebooks/scores.ipynb").read_text()


class Project:
    def __init__(self, root):
        self.root = root
        self.package = root / "src/my_project"

    def write(self, path, text):
        (self.package / path).parent.mkdir(parents=True, exist_ok=True)
        (self.package / path).write_text(text)
        importlib.invalidate_caches()

    def declare(self, folder, kind, **attributes):
        kind = kind if "." in kind else f"fabric_assets.{kind}"
        self.write(
            f"defs/{folder}/defs.yaml",
            yaml.dump({"type": kind, "attributes": attributes}),
        )

    def copy_from_manual(self, *paths):
        """As they stand, but that each component signs in to the stand-in."""
        for path in paths:
            self.write(path, MANUAL[path].replace("attributes:\n", SIGNED_IN))

    def write_example(self):
        self.copy_from_manual(*EXAMPLE)
        self.write(
            "defs/scores/scores.ipynb",
            SCORES.replace("raw_sales", "eu_raw_sales"),
        )

    def refresh(self):
        tree = dg.ComponentTree.for_project(self.root)
        for component in tree.get_all_components(
            of_type=dg.StateBackedComponent
        ):
            asyncio.run(component.refresh_state(self.root))

    def load(self):
        definitions = dg.ComponentTree.for_project(self.root).build_defs()
        dg.Definitions.validate_loadable(definitions)
        return definitions

    def refusal(self):
        """Every message in the chain of errors that loading raises."""
        try:
            self.load()
        except Exception as raised:
            messages = []
            error = raised
            while error:
                messages.append(str(error))
                error = error.__cause__
            return "\n".join(messages)
        raise AssertionError("It loaded.")


def parents(definitions):
    graph = definitions.resolve_asset_graph()
    return {
        key.to_user_string(): sorted(
            dep.to_user_string() for dep in graph.get(key).parent_keys
        )
        for key in graph.materializable_asset_keys
    }
