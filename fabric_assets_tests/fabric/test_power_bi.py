"""The Power BI example, against a server that answers as Power BI's API does."""

import json
import runpy
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import dagster as dg
import pytest

from fabric_assets_tests.support.shop import ROOT, failure

MODEL = dg.AssetKey(["semantic_model", "Sales"])
DAY = "2026-03-01"


class PowerBI(BaseHTTPRequestHandler):
    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        lists = {
            "datasets": [{"id": "model-1", "name": "Sales"}],
            "refreshes": [self.server.ending],
        }
        self.reply(200, {"value": lists.get(self.path.rpartition("/")[2], [])})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/login":
            return self.reply(200, {"access_token": "fake"})
        self.server.refreshes.append((self.path, self.server.totals()))
        return self.reply(202, {})

    def log_message(self, *_):
        pass


@pytest.fixture
def power_bi(fake_shop, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), PowerBI) as server:
        server.refreshes = []
        server.ending = {"status": "Completed"}
        server.totals = lambda: fake_shop.totals("sales_breakdown")
        threading.Thread(
            target=server.serve_forever, args=[0.01], daemon=True
        ).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("dagster_powerbi.resource.BASE_API_URL", url)
        monkeypatch.setattr(
            "dagster_powerbi.resource.MICROSOFT_LOGIN_URL", f"{url}/login"
        )
        hurried = SimpleNamespace(
            monotonic=time.monotonic, sleep=lambda _: None
        )
        monkeypatch.setattr("dagster_powerbi.resource.time", hurried)
        monkeypatch.setattr(
            "fabric_assets.api.spark_resource", lambda _: fake_shop.spark
        )
        fake_shop.set(sales_group_by="note")
        fakes = (
            "POWER_BI_WORKSPACE_ID",
            "AZURE_TENANT_ID",
            "AZURE_CLIENT_ID",
            "AZURE_CLIENT_SECRET",
        )
        for name, value in (
            fake_shop.env | dict.fromkeys(fakes, "fake")
        ).items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.mark.filterwarnings(
    "ignore::dagster.BetaWarning", "ignore::dagster.PreviewWarning"
)
@pytest.mark.filterwarnings(
    "ignore:InitResourceContext.dagster_run is deprecated"
)
def test_the_model_is_refreshed_after_a_publish_and_not_after_a_bad_day(
    fake_shop, power_bi
):
    defs = runpy.run_path(str(ROOT / "examples" / "power_bi.py"))["defs"]()
    cursor = None

    def is_due():
        nonlocal cursor
        result = dg.evaluate_automation_conditions(
            defs, fake_shop.instance, cursor=cursor
        )
        cursor = result.cursor
        return bool(result.get_num_requested(MODEL))

    def refresh():
        job = defs.resolve_implicit_global_asset_job_def()
        return job.execute_in_process(
            instance=fake_shop.instance,
            asset_selection=[MODEL],
            raise_on_error=False,
        ).success

    fake_shop.sell(DAY, "lots")
    assert is_due() is False
    assert "lots" in failure(fake_shop.run(DAY))
    assert is_due() is False

    fake_shop.sell(DAY, 1, 2)
    assert fake_shop.run(DAY).success is True
    assert is_due() is True
    assert refresh() is True
    assert is_due() is False
    assert power_bi.refreshes == [
        ("/groups/fake/datasets/model-1/refreshes", {DAY: (3, 2)})
    ]

    power_bi.ending = {"status": "Failed"}
    assert not refresh()
