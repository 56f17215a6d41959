"""The tables that only a run of a pipeline has shown, as when it loops over a control table.

They are kept in the local OneLake, and join the graph the next time that it is loaded.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import TypeAdapter

from fabric_assets.ids import new_token
from fabric_assets.project.analysis.effects import Effect

Revealed = Mapping[str, Sequence[Effect]]  # by the pipeline's path

_FORMAT: TypeAdapter[Revealed] = TypeAdapter(Revealed)


def revealed_file(onelake: Path, workspace: Path) -> Path:
    return (
        onelake
        / f"fabric_assets/Files/fabric-assets/revealed/{workspace.resolve().name}.json"
    )


def read_revealed(file: Path) -> Revealed:
    return _FORMAT.validate_json(file.read_bytes()) if file.exists() else {}


def save_revealed(file: Path, pipeline: str, effects: Sequence[Effect]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{new_token()}")
    draft.write_bytes(
        _FORMAT.dump_json({**read_revealed(file), pipeline: list(effects)}),
    )
    draft.replace(file)
