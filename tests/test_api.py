import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from helpers import make_settings, micros, record
from offbeat import Pipeline
from offbeat.api import Backend, Status, create_app
from offbeat.metrics import Metrics

HOSTILE = 'H"R\\\n<b>'


def served(now=6, **tables):
    settings = make_settings(**tables)
    pipeline, metrics = Pipeline(settings), Metrics(settings)
    records = [record(hour, 80 + hour, HOSTILE, "bed/7 & 8") for hour in range(7)]
    metrics.count_applied(
        pipeline.apply(pipeline.check(pipeline.intake.decode(records)).readings, micros(6)), micros(6)
    )
    metrics.show_engines([pipeline.engine], "baseline", micros(now))

    async def peek(entity, horizons):
        return pipeline.engine.peek(entity, horizons, micros(now))

    return TestClient(create_app(Backend(settings, metrics, lambda: Status(status="ready"), peek)), "http://127.0.0.1")


def ask(client, headers=None, **params):
    return client.get("/api/forecast", params={"entity": "bed/7 & 8"} | params, headers=headers)


def test_any_horizon_up_to_the_longest():
    reply = ask(served(), horizon="90m").json()
    assert (reply["times"], reply["stale"]) == (["2026-03-01T07:30:00Z"], False)
    assert reply["variables"][HOSTILE]["value"] == [86]


def test_a_quiet_entity_is_stale():
    assert ask(served(now=11)).json()["stale"]


@pytest.mark.parametrize(
    ("params", "status"), [({"horizon": "5h"}, 422), ({"horizon": "x"}, 422), ({"entity": "?"}, 404)]
)
def test_bad_questions(params, status):
    assert ask(served(), **params).status_code == status


def test_entities_are_not_shown_beyond_loopback_without_the_token():
    assert ask(served(), {"host": "rebound.example"}).status_code == 403
    assert ask(served(http={"host": "0.0.0.0"})).status_code == 403
    client = served(http={"host": "0.0.0.0", "token": "secret"})
    assert [ask(client, {"authorization": f"Bearer {token}"}).status_code for token in ("guess", "secret")] == [
        401,
        200,
    ]
    assert client.get("/metrics").status_code == 200


def errors(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {tuple(s.labels.values()): s.value for f in families if f.name == "offbeat_forecast_mae" for s in f.samples}


def test_error_is_exported_by_variable_and_horizon_until_the_variable_goes():
    assert errors(served()) == {("1h", HOSTILE): 1, ("4h", HOSTILE): 4}
    assert errors(served(now=100)) == {}
