"""The Dagster resource that runs notebooks and the workspace's other items on Fabric."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import dagster as dg
from pydantic import Field, PrivateAttr, field_validator

from fabric_assets.config import API_URL, ONELAKE_URL, check_host
from fabric_assets.dagster_internals import StepContext
from fabric_assets.engines.runner import (
    Compute,
    Job,
    JobDefinition,
    Outcome,
    SparkResource,
    TableSync,
    WorkspaceItem,
    dagster_errors,
)
from fabric_assets.errors import SettingsError, summary
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.notebook_source.notebook import (
    Notebook,
    Parameters,
    pipeline_values,
    plain_values,
)

if TYPE_CHECKING:
    from azure.core.credentials import AccessToken, TokenCredential

    from fabric_assets.engines.fabric.connection import Connection
    from fabric_assets.engines.fabric.models import FabricItem
    from fabric_assets.engines.fabric.transport import Clock

ITEM_TYPES = ("Notebook", "SparkJobDefinition", "DataPipeline", "Dataflow", "CopyJob")


@dataclass(frozen=True)
class _InTenant:
    """Asks for tokens of one tenant.

    By itself, `az login` gives those of its default one.
    """

    credential: "TokenCredential"
    tenant: str

    def get_token(self, *scopes: str, **options: Any) -> "AccessToken":
        return self.credential.get_token(
            *scopes, **{"tenant_id": self.tenant, **options}
        )


class FabricSparkResource(SparkResource):
    """Runs notebooks on Fabric Spark, with a lakehouse in OneLake.

    Signs in as azure-identity does: a service principal from the AZURE_* variables, a
    managed identity, or a developer's `az login`. Override `make_credential` for
    anything else.
    """

    workspace: str = Field(description="Name or GUID.")
    lakehouse: str = Field(description="Name or GUID.")
    api_url: str = API_URL
    onelake_url: str = ONELAKE_URL

    _hosts = field_validator("api_url", "onelake_url")(check_host)
    _connection: "Connection | None" = PrivateAttr(None)

    def make_credential(self) -> "TokenCredential":
        from azure.identity import DefaultAzureCredential

        # It logs each way of signing in that it tried; the error that follows says
        # enough.
        logging.getLogger("azure.identity").setLevel(logging.ERROR)
        credential = DefaultAzureCredential()
        tenant = os.environ.get("AZURE_TENANT_ID")
        return _InTenant(credential, tenant) if tenant else credential

    def make_clock(self) -> "Clock":
        from fabric_assets.engines.fabric.transport import Clock

        return Clock()

    def connect(self) -> "Connection":
        from fabric_assets.engines.fabric.connection import Connection
        from fabric_assets.engines.fabric.transport import Tokens, Transport
        from fabric_assets.engines.fabric.workspace import WorkspaceClient

        if self._connection is None:
            tokens = Tokens(self.make_credential())
            workspace = WorkspaceClient(
                Transport(self.api_url, tokens, self.make_clock()), self.workspace
            )
            self._connection = Connection(
                workspace, self.lakehouse, self.onelake_url, tokens, self.time_limit
            )
        return self._connection

    def open_lakehouse(self) -> Lakehouse:
        return self.connect().lakehouse

    def _fetch_notebook(self, name: str) -> Notebook:
        from fabric_assets.engines.fabric.deployment import fetch

        _, notebook = fetch(self.connect().workspace, name)
        return notebook

    @contextmanager
    def claim(
        self, context: StepContext, scope: Sequence[str], work: str
    ) -> Iterator[Job]:
        with self.connect().claim(context, scope, work) as job:
            yield job

    def cancel_abandoned(
        self, instance: dg.DagsterInstance, grace: timedelta
    ) -> list[str]:
        return self.connect().cancel_abandoned(instance, grace)

    def unfinished_tokens(self) -> set[str]:
        return {entry.token for entry in self.connect().journal.entries()}

    def refresh_sql_endpoint(self, tables: Sequence[str]) -> dict[str, TableSync]:
        from fabric_assets.engines.fabric.sql_endpoint import refresh

        if not tables:
            return {}
        try:
            connection = self.connect()
            return refresh(
                connection.workspace,
                connection.lakehouse_id,
                connection.lakehouse,
                tables,
            )
        except (
            Exception
        ) as error:  # also a reply of an odd shape: the commits stand regardless
            unknown = TableSync(
                None, f"The SQL endpoint gave no verdict. {summary(error)}"
            )
            return dict.fromkeys(tables, unknown)

    def remove_old_notebooks(self) -> list[str]:
        from fabric_assets.engines.fabric.old_notebooks import remove_old_notebooks

        connection = self.connect()
        uncollected = {entry.item_id for entry in connection.journal.entries()}
        return remove_old_notebooks(
            connection.workspace, connection.lakehouse, uncollected
        )

    def list_items(self) -> "list[FabricItem]":
        """What `run_item` can run, without the notebooks that fabric-assets deployed."""
        from fabric_assets.engines.fabric.submission import runnable_items

        with dagster_errors():
            return runnable_items(self.connect().workspace)

    def run_item(
        self,
        context: StepContext,
        item_type: str,
        name: str,
        parameters: Mapping[str, Any] | None = None,
    ) -> Outcome:
        """Runs an item of the workspace, by name or GUID, to its end, or raises
        dagster.Failure.

        `item_type` is Notebook, SparkJobDefinition, DataPipeline, Dataflow or CopyJob.
        After a crash, the same call takes over the job that it had started.
        """
        with dagster_errors():
            if item_type not in ITEM_TYPES:
                raise SettingsError(
                    f"Cannot run a '{item_type}'. The item types are"
                    f" {', '.join(ITEM_TYPES)}."
                )
            if parameters and item_type in ("SparkJobDefinition", "CopyJob"):
                advice = (
                    ""
                    if item_type == "CopyJob"
                    else " Give `run_job_definition` arguments."
                )
                raise SettingsError(
                    f"Fabric takes no parameters for a {item_type}, so {name} would run"
                    f" without {', '.join(parameters)}.{advice}"
                )
            if item_type == "SparkJobDefinition":
                return self.run_job_definition(context, name)
            is_notebook = item_type == "Notebook"
            if item_type == "DataPipeline":
                values = pipeline_values(parameters or {})
            else:
                values = plain_values(parameters or {}, names_are_code=is_notebook)
            program = name if is_notebook else WorkspaceItem(item_type, name)
            return self._run(context, program, values, None)

    def run_pipeline(
        self,
        context: StepContext,
        name: str,
        parameters: Mapping[str, Any] | None = None,
    ) -> Outcome:
        """Runs a Data Pipeline, as `run_item` does.

        A parameter may also be a list or a dict.
        """
        return self.run_item(context, "DataPipeline", name, parameters)

    def run_dataflow(
        self, context: StepContext, name: str, parameters: Parameters | None = None
    ) -> Outcome:
        """Runs a Dataflow, as `run_item` does. Its parameters must be public ones."""
        return self.run_item(context, "Dataflow", name, parameters)

    def run_copy_job(
        self, context: StepContext, name: str, parameters: Parameters | None = None
    ) -> Outcome:
        """Runs a Copy Job, as `run_item` does.

        It takes no parameters, so any are refused.
        """
        return self.run_item(context, "CopyJob", name, parameters)

    def run_job_definition(
        self,
        context: StepContext,
        name: str,
        arguments: Sequence[str] = (),
        *,
        environment: str | None = None,
    ) -> Outcome:
        """Runs a Spark Job Definition, by name or GUID, to its end, or raises
        dagster.Failure.
        """
        with dagster_errors():
            if isinstance(arguments, str):
                raise SettingsError("Give the arguments as a list, one item each.")
            for argument in arguments:
                if not re.fullmatch(r"""[^\s"'\\]+""", argument):
                    raise SettingsError(
                        "Fabric splits arguments at spaces and documents no quoting,"
                        f" so {argument!r} may not arrive intact. Percent-encode it, or"
                        " use a file."
                    )
            program = JobDefinition(name, " ".join(arguments))
            return self._run(context, program, {}, Compute(environment=environment))
