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

ITEM_TYPES = (
    "Notebook",
    "SparkJobDefinition",
    "DataPipeline",
    "Dataflow",
    "CopyJob",
)


@dataclass(frozen=True)
class _InTenant:
    """Asks for tokens of one tenant.

    By itself, `az login` gives those of its default one.
    """

    credential: "TokenCredential"
    tenant: str

    def get_token(self, *scopes: str, **options: Any) -> "AccessToken":
        return self.credential.get_token(
            *scopes,
            **{"tenant_id": self.tenant, **options},
        )


class FabricSparkResource(SparkResource):
    """Runs notebooks on Fabric Spark, with a lakehouse in OneLake.

    Signs in as azure-identity does: a service principal from the AZURE_* variables, a
    managed identity, or a developer's `az login`. Override `make_credential` for
    anything else.

    Example:
        spark = FabricSparkResource(workspace="Retail Data", lakehouse="Sales")
        defs = dg.Definitions(assets=[scores], resources={"spark": spark})
    """

    workspace: str = Field(description="Name or GUID.")
    lakehouse: str = Field(description="Name or GUID.")
    api_url: str = API_URL
    onelake_url: str = ONELAKE_URL

    _hosts = field_validator("api_url", "onelake_url")(check_host)
    _connection: "Connection | None" = PrivateAttr(None)

    def make_credential(self) -> "TokenCredential":
        """Returns the credential to sign in with. Override this to sign in your way.

        Example:
            def make_credential(self):
                return ManagedIdentityCredential(client_id=CLIENT_ID)
        """
        from azure.identity import DefaultAzureCredential

        # It logs each way of signing in that it tried; the error that follows says
        # enough.
        logging.getLogger("azure.identity").setLevel(logging.ERROR)
        credential = DefaultAzureCredential()
        tenant = os.environ.get("AZURE_TENANT_ID")
        return _InTenant(credential, tenant) if tenant else credential

    def make_clock(self) -> "Clock":
        """Returns the clock by which jobs are polled. A test may override this.

        Example:
            def make_clock(self):
                return clock_that_never_sleeps
        """
        from fabric_assets.engines.fabric.transport import Clock

        return Clock()

    def connect(self) -> "Connection":
        """Returns the connection to the workspace, which is made on first use.

        Example:
            workspace_id = spark.connect().workspace.id
        """
        from fabric_assets.engines.fabric.connection import Connection
        from fabric_assets.engines.fabric.transport import Tokens, Transport
        from fabric_assets.engines.fabric.workspace import WorkspaceClient

        if self._connection is None:
            tokens = Tokens(self.make_credential())
            transport = Transport(self.api_url, tokens, self.make_clock())
            self._connection = Connection(
                workspace=WorkspaceClient(transport, self.workspace),
                lakehouse_name=self.lakehouse,
                onelake_url=self.onelake_url,
                tokens=tokens,
                time_limit=self.time_limit,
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
        self,
        context: StepContext,
        scope: Sequence[str],
        work: str,
    ) -> Iterator[Job]:
        with self.connect().claim(context, scope, work) as job:
            yield job

    def cancel_abandoned(
        self,
        instance: dg.DagsterInstance,
        grace: timedelta,
    ) -> list[str]:
        return self.connect().cancel_abandoned(instance, grace)

    def unfinished_tokens(self) -> set[str]:
        return {entry.token for entry in self.connect().journal.entries()}

    def refresh_sql_endpoint(
        self,
        tables: Sequence[str],
    ) -> dict[str, TableSync]:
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
        except Exception as error:
            # Also for a reply of an odd shape: the commits stand regardless.
            unknown = TableSync(
                is_readable=None,
                detail=f"The SQL endpoint gave no verdict. {summary(error)}",
            )
            return dict.fromkeys(tables, unknown)

    def remove_old_notebooks(self) -> list[str]:
        from fabric_assets.engines.fabric.old_notebooks import (
            remove_old_notebooks,
        )

        connection = self.connect()
        uncollected = {entry.item_id for entry in connection.journal.entries()}
        return remove_old_notebooks(
            connection.workspace,
            connection.lakehouse,
            uncollected,
        )

    def list_items(self) -> "list[FabricItem]":
        """Lists what `run_item` can run, without the notebooks that we deployed.

        Example:
            names = [item.display_name for item in spark.list_items()]
        """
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
        """Runs a workspace's item, by name or GUID, or raises dagster.Failure.

        `item_type` is Notebook, SparkJobDefinition, DataPipeline, Dataflow or CopyJob.
        The call returns when the job has ended. After a crash, the same call takes over
        the job that it had started.

        Example:
            spark.run_item(context, "DataPipeline", "Load exports", {"region": "eu"})
        """
        with dagster_errors():
            if item_type not in ITEM_TYPES:
                raise SettingsError(
                    f"Cannot run a '{item_type}'. The item types are"
                    f" {', '.join(ITEM_TYPES)}.",
                )
            if parameters and item_type in ("SparkJobDefinition", "CopyJob"):
                advice = ""
                if item_type == "SparkJobDefinition":
                    advice = " Give `run_job_definition` arguments."
                raise SettingsError(
                    f"Fabric takes no parameters for a {item_type}, so {name} would run"
                    f" without {', '.join(parameters)}.{advice}",
                )
            if item_type == "SparkJobDefinition":
                return self.run_job_definition(context, name)
            is_notebook = item_type == "Notebook"
            if item_type == "DataPipeline":
                values = pipeline_values(parameters or {})
            else:
                values = plain_values(
                    parameters or {},
                    names_are_code=is_notebook,
                )
            program = name if is_notebook else WorkspaceItem(item_type, name)
            return self._run(context, program, values, compute=None)

    def run_pipeline(
        self,
        context: StepContext,
        name: str,
        parameters: Mapping[str, Any] | None = None,
    ) -> Outcome:
        """Runs a Data Pipeline, as `run_item` does.

        A parameter may also be a list or a dict.

        Example:
            spark.run_pipeline(context, "Load exports", {"regions": ["eu", "us"]})
        """
        return self.run_item(context, "DataPipeline", name, parameters)

    def run_dataflow(
        self,
        context: StepContext,
        name: str,
        parameters: Parameters | None = None,
    ) -> Outcome:
        """Runs a Dataflow, as `run_item` does. Its parameters must be public ones.

        Example:
            spark.run_dataflow(context, "Tidy customers", {"region": "eu"})
        """
        return self.run_item(context, "Dataflow", name, parameters)

    def run_copy_job(
        self,
        context: StepContext,
        name: str,
        parameters: Parameters | None = None,
    ) -> Outcome:
        """Runs a Copy Job, as `run_item` does.

        It takes no parameters, so any are refused.

        Example:
            spark.run_copy_job(context, "Copy orders")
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
        """Runs a Spark Job Definition, by name or GUID, or raises dagster.Failure.

        Example:
            spark.run_job_definition(context, "Score", ["--day", "2026-03-01"])
        """
        with dagster_errors():
            if isinstance(arguments, str):
                raise SettingsError(
                    "Give the arguments as a list, one item each.",
                )
            for argument in arguments:
                if not re.fullmatch(r"""[^\s"'\\]+""", argument):
                    raise SettingsError(
                        "Fabric splits arguments at spaces and documents no quoting,"
                        f" so {argument!r} may not arrive intact. Percent-encode it, or"
                        " use a file.",
                    )
            program = JobDefinition(name, " ".join(arguments))
            return self._run(
                context,
                program,
                {},
                Compute(environment=environment),
            )
