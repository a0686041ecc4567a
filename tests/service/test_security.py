"""TLS, mutual TLS and SASL against a real broker; and secrets, which are never printed."""

import asyncio
import base64
import json
import time

import pytest

from deployment import Deployment, eventually
from helpers import WARD_TOML, certify, make_settings, record
from local_kafka import Extra, LocalKafka, free_port
from offbeat import Settings, UsageError
from offbeat.service.storage import access
from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.log.interface import Outgoing, Partition, Topic
from offbeat_connectors.log.kafka import connect
from others import web_server

PASSWORD, KEY_PASSWORD = "hush-4821", "hush-key"
PROTOCOLS = {"TLS": "SSL", "MUTUAL": "SSL", "LOGIN": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT", "BEARER": "SASL_SSL"}
PORTS = {name: free_port() for name in PROTOCOLS}
TRUSTING = {"ssl_cafile": "ca.crt"}
CERTIFIED = TRUSTING | {"ssl_certfile": "client.crt", "ssl_keyfile": "client.key", "ssl_key_password": KEY_PASSWORD}
LOGIN = {"sasl_mechanism": "PLAIN", "sasl_username": "offbeat", "sasl_password": PASSWORD}


@pytest.fixture(scope="module")
def secured(tmp_path_factory, java):
    folder = tmp_path_factory.mktemp("secured")
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    for authority in ("ca", "stranger"):
        certify(folder, authority, "-noenc", "-addext", "keyUsage=keyCertSign,digitalSignature")
    certify(folder, "broker", "-noenc", "-addext", "subjectAltName=IP:127.0.0.1", *signed)
    certify(folder, "client", "-passout", f"pass:{KEY_PASSWORD}", *signed)
    (folder / "broker.pem").write_text((folder / "broker.key").read_text() + (folder / "broker.crt").read_text())
    modules = "org.apache.kafka.common.security"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "ca.crt",
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.clear.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.bearer.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.bearer.oauthbearer.connections.max.reauth.ms": 3_600_000,  # so that it ends a lapsed session
        "listener.name.bearer.oauthbearer.sasl.jaas.config": f"{modules}.oauthbearer.OAuthBearerLoginModule required "
        'unsecuredLoginStringClaim_sub="broker";',
    }
    for listener in ("login", "clear"):
        plain = f'{modules}.plain.PlainLoginModule required user_offbeat="{PASSWORD}";'
        properties[f"listener.name.{listener}.plain.sasl.jaas.config"] = plain
    for bits in (256, 512):
        properties[f"listener.name.login.scram-sha-{bits}.sasl.jaas.config"] = (
            f"{modules}.scram.ScramLoginModule required;"
        )
    users = tuple(f"--add-scram=SCRAM-SHA-{bits}=[name=offbeat,password={PASSWORD}]" for bits in (256, 512))
    listeners = {name: (protocol, PORTS[name]) for name, protocol in PROTOCOLS.items()}
    with LocalKafka(folder, extra=Extra(listeners, properties, users)) as broker:
        yield broker


def round_trip(listener, table):
    async def run():
        kafka = make_settings(kafka={"bootstrap": f"127.0.0.1:{PORTS[listener]}"} | table).kafka
        async with connect(access(kafka)) as cluster:
            await cluster.ensure([Topic("echo", 1)])
            (offset,) = await cluster.send([Outgoing("echo", listener.encode())])
            return {found.offset: found.value async for found in cluster.read_all(Partition("echo", 0))}[offset]

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("listener", "table"),
    [
        ("TLS", TRUSTING),
        ("MUTUAL", CERTIFIED),
        *(
            ("LOGIN", TRUSTING | LOGIN | {"sasl_mechanism": name})
            for name in ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
        ),
        ("CLEAR", LOGIN | {"security_protocol": "SASL_PLAINTEXT"}),
    ],
)
def test_each_way_in_works(secured, monkeypatch, listener, table):
    monkeypatch.chdir(secured.folder)
    assert round_trip(listener, table) == listener.encode()


@pytest.mark.parametrize(
    ("listener", "table", "cause", "worth_waiting"),
    [
        ("TLS", {"security_protocol": "SSL"}, "not trusted", False),
        ("TLS", {"ssl_cafile": "stranger.crt"}, "not trusted", False),
        ("TLS", TRUSTING | {"bootstrap": f"localhost:{PORTS['TLS']}"}, "mismatch", False),
        ("TLS", {"ssl_cafile": "absent.crt"}, "kafka.ssl_cafile: No such file", False),
        ("TLS", {}, "kafka.security_protocol", True),
        ("MUTUAL", TRUSTING, "kafka.ssl_certfile", True),
        ("MUTUAL", CERTIFIED | {"ssl_key_password": None}, "kafka.ssl_key_password", False),
        ("LOGIN", TRUSTING | LOGIN | {"sasl_password": "hush-wrong"}, "refused kafka.sasl_username", False),
        ("LOGIN", TRUSTING | LOGIN | {"sasl_mechanism": "SCRAM-SHA-512", "sasl_password": "hush"}, "refused", False),
        ("LOGIN", TRUSTING, "wants SASL", True),
        ("CLEAR", LOGIN | {"security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "SCRAM-SHA-256"}, "offer", False),
    ],
)
def test_each_refusal_names_its_cause(secured, monkeypatch, listener, table, cause, worth_waiting):
    monkeypatch.chdir(secured.folder)
    with pytest.raises(ConnectorError, match=cause) as refusal:
        round_trip(listener, table)
    assert isinstance(refusal.value, Outage) == worth_waiting
    assert "hush" not in str(refusal.value)


def test_the_service_runs_with_its_password_in_a_file(secured, tmp_path, monkeypatch):
    (tmp_path / "password").write_text(f"\N{BYTE ORDER MARK}{PASSWORD}\r\n")
    deployment = Deployment(secured.bootstrap, "secure", tmp_path)
    login = f'sasl_mechanism = "SCRAM-SHA-512"\nsasl_username = "offbeat"\nssl_cafile = "{secured.folder}/ca.crt"\n'
    monkeypatch.setenv("OFFBEAT_KAFKA__BOOTSTRAP", f"127.0.0.1:{PORTS['LOGIN']}")
    monkeypatch.setenv("OFFBEAT_KAFKA__SASL_PASSWORD_FILE", str(tmp_path / "password"))
    deployment.configure(f'log_level = "debug"\n{WARD_TOML}', login)
    try:
        worker = deployment.start()
        deployment.send([record(0, 80)])
        eventually(deployment.latest, "a forecast")
        shown = worker.get("/metrics").text
        assert worker.stop() == 0
    finally:
        deployment.close()
    assert "hush" not in shown + worker.log


@pytest.mark.parametrize("password", ["hush", "12345", "null", '{"hush": 1}', " hush "])
def test_a_password_from_the_environment_is_taken_as_it_is_and_not_shown(tmp_path, monkeypatch, password):
    (tmp_path / "s.toml").write_text(f'{WARD_TOML}[kafka]\nsasl_mechanism = "PLAIN"\nsasl_username = "u"\n')
    monkeypatch.setenv("OFFBEAT_KAFKA__SASL_PASSWORD", password)
    settings = Settings.load(tmp_path / "s.toml")
    assert (access(settings.kafka).sasl_password, settings.kafka.protocol) == (password, "SASL_SSL")
    assert "hush" not in repr(settings) + repr(access(settings.kafka)) + settings.model_dump_json()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"sasl_password": "hush"}, "SASL needs"),
        ({"sasl_pasword": "hush"}, "nearest valid one is kafka.sasl_password"),
        ({"sasl_password": ["hush"]}, "kafka.sasl_password"),
        (LOGIN | {"security_protocol": "SSL"}, "would ignore"),
        (TRUSTING | {"security_protocol": "PLAINTEXT"}, "would ignore"),
    ],
)
def test_credentials_that_would_not_be_used_are_refused(table, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        make_settings(kafka=table)
    assert "hush" not in str(refusal.value)


def unsigned_token(seconds):
    """Which Kafka's own default validator takes, after checking its times."""
    parts = {"alg": "none"}, {"sub": "offbeat", "iat": time.time() - 1, "exp": time.time() + seconds}
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


def test_oauth_tokens_are_renewed_as_they_lapse_and_through_an_issuers_outage(secured, tmp_path):
    issued, failing = [], []

    def issue(request):
        if request.headers["authorization"] != "Basic " + base64.b64encode(f"offbeat:{PASSWORD}".encode()).decode():
            return 401, {"error": "invalid_client"}
        assert request.body == b"grant_type=client_credentials&scope=kafka"
        issued.append(unsigned_token(6))
        return (
            failing.pop() if failing else (200, {"access_token": issued[-1], "expires_in": 6, "token_type": "Bearer"})
        )

    (tmp_path / "token").write_text(unsigned_token(600) + "\n")
    bearer = {"sasl_mechanism": "OAUTHBEARER", "ssl_cafile": str(secured.folder / "ca.crt")}
    assert round_trip("BEARER", bearer | {"oauth_token_file": tmp_path / "token"}) == b"BEARER"
    with web_server(issue) as url:
        table = LOGIN | bearer | {"oauth_url": url, "oauth_scope": "kafka"}
        with pytest.raises(ConnectorError, match=r"oauth_url refused"):
            round_trip("BEARER", table | {"sasl_password": "wrong"})
        running = Deployment(secured.bootstrap, "bearer", tmp_path)
        settings = {"bootstrap": f"127.0.0.1:{PORTS['BEARER']}"} | table
        environment = {f"OFFBEAT_KAFKA__{key.upper()}": value for key, value in settings.items()}
        try:
            worker = running.start(environment=environment)
            for name in "abc":
                count = len(issued)
                failing.extend([(500, {}), (200, b"<html>")] * (name == "b"))
                eventually(lambda count=count: len(issued) > count + 1 and not failing, "new tokens")
                running.send([record(0, 1, entity=name)])
                eventually(lambda name=name: name in running.latest(), "a forecast")
            assert not any(secret in worker.log for secret in (PASSWORD, issued[0], "Traceback"))
        finally:
            running.close()
            print(running.workers[0].log)
