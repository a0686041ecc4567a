import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from helpers import make_settings, micros, record
from offbeat import Pipeline, UsageError
from offbeat.metrics import Metrics
from offbeat.service.serving.owners import Owner
from offbeat.web.api import create_app
from offbeat.web.backend import Backend, Elsewhere, Status, Unavailable

HOSTILE = 'H"R\\\n<b>'


def served(now=6, **tables):
    settings = make_settings(model={"start": "scratch"}, **tables)  # whose forecasts are the last value
    pipeline, metrics = Pipeline(settings), Metrics(settings)
    records = [record(hour, 80 + hour, HOSTILE, "bed/7 & 8") for hour in range(7)]
    metrics.count_applied(
        pipeline.apply(pipeline.check(pipeline.intake.decode(records)).readings, micros(6)), micros(6)
    )
    metrics.show_engines([pipeline.engine], "baseline", micros(now))

    async def visit(entity, work):
        return work(pipeline.engine, micros(now))

    return TestClient(create_app(Backend(settings, metrics, lambda: Status(status="ready"), visit)), "http://127.0.0.1")


def ask(client, headers=None, **params):
    return client.get("/api/forecast", params={"entity": "bed/7 & 8"} | params, headers=headers)


def test_any_horizon_up_to_the_longest():
    reply = ask(served(), horizon="90m").json()
    assert (reply["times"], reply["stale"]) == (["2026-03-01T07:30:00Z"], False)
    assert reply["variables"][HOSTILE]["value"] == [86]


def test_a_quiet_entity_is_stale():
    assert ask(served(now=11)).json()["stale"]


@pytest.mark.parametrize(
    ("params", "status"),
    [
        ({"horizon": "5h"}, 422),
        ({"horizon": "x"}, 422),
        ({"entity": "?"}, 404),
        ({"at": "noon"}, 422),
        ({"horizon": ["1h", "2h"]}, 422),
    ],
)
def test_bad_questions(params, status):
    assert ask(served(), **params).status_code == status


def test_a_gateway_may_give_the_token_in_its_query_which_opens_nothing_else():
    client = served(http={"host": "0.0.0.0", "token": "secret"})
    sent = [
        client.get("/api/readings", params={"PASSWORD": token, "t": 1}).status_code for token in ("guess", "secret")
    ]
    assert (sent, ask(client, token="secret").status_code) == ([401, 503], 401)  # 503: this stand-in has no journal


def test_entities_are_not_shown_beyond_loopback_without_the_token():
    assert ask(served(), {"host": "rebound.example"}).status_code == 403
    assert ask(served(http={"host": "0.0.0.0"})).status_code == 403
    client = served(http={"host": "0.0.0.0", "token": "secret"})
    assert [ask(client, {"authorization": f"Bearer {token}"}).status_code for token in ("guess", "secret")] == [
        401,
        200,
    ]
    assert client.get("/metrics").status_code == 200


@pytest.mark.parametrize("path", ["/api/forecast?entity=x", "/metrics", "/readyz"])
@pytest.mark.parametrize(
    "headers",
    [
        {"host": "rebound.example:8750"},
        {"origin": "https://elsewhere.example"},
        {"origin": "http://127.0.0.1:3000"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
    ],
)
def test_a_page_on_another_origin_can_neither_read_nor_drive(client, path, headers):
    for method in ("GET", "POST", "OPTIONS"):
        reply = client.request(method, path, headers=headers)
        assert reply.status_code == 403
        assert "access-control-allow-origin" not in reply.headers


@pytest.fixture(scope="module")
def client():
    return served()


def test_links_and_the_services_own_pages_work(client):
    assert ask(client, {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}).status_code == 200
    assert ask(client, {"sec-fetch-site": "same-origin", "origin": "http://127.0.0.1"}).status_code == 200


def test_the_token_can_come_from_a_file(tmp_path):
    (tmp_path / "token").write_text("secret\n")
    client = served(http={"token_file": tmp_path / "token"})
    assert [ask(client, headers).status_code for headers in ({}, {"authorization": "Bearer secret"})] == [401, 200]
    (tmp_path / "token").write_text("\n")
    with pytest.raises(UsageError, match="is empty"):
        served(http={"token_file": tmp_path / "token"})


def test_recovery_shows_its_progress_and_answers_nothing():
    backend = Backend(make_settings(), Metrics(make_settings()))
    backend.status = lambda: Status(status="restoring", partitions_left=2, batches_left=40)
    client = TestClient(create_app(backend), "http://127.0.0.1")
    assert client.get("/readyz").json() == {"status": "restoring", "partitions_left": 2, "batches_left": 40}
    assert (client.get("/readyz").status_code, ask(client).status_code) == (503, 503)
    assert "\noffbeat_restoring_batches 40.0" in client.get("/metrics").text


def test_an_owner_that_cannot_be_reached_is_not_redirected_to():
    here = Owner("1", "http://127.0.0.1:8750", "alpha")
    here.insist_on(here.signature())
    for signature in (
        "",
        Owner("2", here.url, "alpha").signature(),
        Owner("2", "http://127.0.0.1:1", "beta").signature(),
    ):
        with pytest.raises(Unavailable):
            here.insist_on(signature)
    with pytest.raises(Elsewhere, match="http://beta:8750"):
        here.insist_on(Owner("2", "http://beta:8750", None).signature())


def errors(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {tuple(s.labels.values()): s.value for f in families if f.name == "offbeat_forecast_mae" for s in f.samples}


def test_error_is_exported_by_variable_and_horizon_until_the_variable_goes():
    assert errors(served()) == {("1h", HOSTILE): 1, ("4h", HOSTILE): 4}
    assert errors(served(now=100)) == {}
