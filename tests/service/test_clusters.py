"""Kafka clusters that are partly down, strict, or written to in transactions."""

import asyncio
import time

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import NewTopic
from aiokafka.protocol.admin import CreateAclsRequest

from conftest import close_and_show_logs
from deployment import Deployment, eventually
from helpers import WARD_TOML, record
from local_kafka import Extra, LocalKafka, free_port
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.log.interface import Outgoing, Partition, Topic

LOGIN = 'security_protocol = "SASL_PLAINTEXT"\nsasl_mechanism = "PLAIN"\n'
LOGIN += 'sasl_username = "offbeat"\nsasl_password = "hush"\n'
TOPIC, GROUP, PREFIXED, ALLOW, DENY, ALL, DELETE = 2, 3, 4, 3, 2, 2, 6  # Kafka's numbers for ACLs


@pytest.fixture(scope="module")
def first(tmp_path_factory, java):
    """Anyone may do anything on its plain listener. On its other, sessions last two seconds, and ACLs apply."""
    properties = {
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.login.plain.sasl.jaas.config": "org.apache.kafka.common.security.plain.PlainLoginModule "
        'required user_offbeat="hush";',
        "listener.name.login.plain.connections.max.reauth.ms": 2000,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    with LocalKafka(
        tmp_path_factory.mktemp("first"), extra=Extra({"LOGIN": ("SASL_PLAINTEXT", port := free_port())}, properties)
    ) as broker:
        broker.login = f"127.0.0.1:{port}"
        yield broker


@pytest.fixture
def deploy(first, tmp_path):
    made = []

    def deploy(name, *, login=False):
        (tmp_path / str(len(made))).mkdir()
        made.append(Deployment(first.login if login else first.bootstrap, name, tmp_path / str(len(made))))
        made[-1].configure(WARD_TOML, 'snapshot_interval = "500ms"\n' + LOGIN * login)
        return made[-1]

    yield deploy
    for deployment in made:
        close_and_show_logs(deployment)


def rule(deployment, kind, prefix, operation, permission):
    request = CreateAclsRequest(kind, prefix, PREFIXED, "User:offbeat", "*", operation, permission)
    deployment.on_cluster(lambda cluster: cluster._admin._send_request(request))


def test_a_refusal_names_its_resource_and_neither_trimming_nor_an_expired_session_stops_the_worker(deploy):
    admin, guarded = deploy("strict"), deploy("strict", login=True)
    with pytest.raises(ConnectorError, match="needs Write on some topic"):
        guarded.send([])
    rule(admin, TOPIC, "strict", ALL, ALLOW)
    with pytest.raises(ConnectorError, match=r'refused to create the topic "other-in": Authorization failed'):
        deploy("other", login=True).send([])
    rule(admin, TOPIC, "strict", DELETE, DENY)
    worker = guarded.start(wait=False)
    assert worker.process.wait(120) == 1
    assert 'the group "strict' in worker.log.splitlines()[-1]
    assert "GROUP_AUTHORIZATION_FAILED" in worker.log.splitlines()[-1]

    rule(admin, GROUP, "strict", ALL, ALLOW)
    worker, hours = guarded.start(), iter(range(10**6))

    def untrimmed():
        admin.send([record(next(hours) / 100, 80)])
        return 'cannot trim the topic "strict.journal"' in worker.log

    eventually(untrimmed, "a trim to be refused")
    for _ in range(3):
        time.sleep(2.1)  # so that every session has expired
        untrimmed()
    count = next(hours)
    eventually(lambda: worker.metric("readings_total") == count, "every reading")
    assert "Waiting for it" not in worker.log
    assert worker.log.count('cannot trim the topic "strict.journal"') == 1


def test_a_topic_setting_that_is_refused_gives_way_and_the_others_stay(deploy, caplog):
    async def create(cluster):
        await cluster.ensure([Topic("picky", 1, {"segment.bytes": "1", "retention.ms": "-1"})])
        return await cluster.configs("picky")

    assert deploy("picky").on_cluster(create)["retention.ms"] == "-1"
    assert "segment.bytes: Value must be at least" in caplog.text


def test_a_transactions_markers_and_aborted_records_are_no_lag_and_no_gap(deploy):
    deployment = deploy("atomic")
    topic = deployment.kafka.input

    async def send(cluster):
        await cluster.ensure([Topic(topic, 1)])
        async with AIOKafkaProducer(bootstrap_servers=deployment.bootstrap, transactional_id=topic) as producer:
            for hour, ending in enumerate([producer.commit_transaction, producer.abort_transaction]):
                await producer.begin_transaction()
                await producer.send_and_wait(topic, record(hour, 80))
                await ending()

    deployment.on_cluster(send)
    worker = deployment.start()
    eventually(
        lambda: deployment.committed(1) == 4 and worker.metric("consumer_lag") == 0, "two records and two markers"
    )
    assert worker.stop() == 0
    deployment.on_cluster(lambda cluster: cluster.trim(Partition(topic, 0), 4))
    worker = deployment.start()
    assert (worker.metric("gap_records_total"), worker.metric("window_readings") <= 1) == (0, True)


def test_with_a_broker_down_only_its_partition_waits_and_new_topics_still_get_it(first, deploy, tmp_path):
    deployment, second = deploy("split"), LocalKafka(tmp_path / "second", beside=first)
    topic, named = deployment.kafka.input, "split-in partition 0 has no leader"

    async def replicas(cluster):
        (journal,) = await cluster._admin.describe_topics([deployment.kafka.own("journal")])
        return {len(partition["replicas"]) for partition in journal["partitions"]}

    async def arrange(cluster):
        await cluster.committed("any", [Partition(topic, 0)])  # so that the groups' own topic is on the first alone
        await asyncio.to_thread(second.start)
        await cluster._admin.create_topics([NewTopic(topic, -1, -1, {0: [2], 1: [1]})])
        await cluster.send([Outgoing(topic, record(0, 80, entity="far"), partition=0)])

    try:
        deployment.on_cluster(arrange)
        second.stop()
        worker = deployment.start()
        assert deployment.on_cluster(replicas) == {2}
        deployment.send([record(0, 80, entity="near")], partition=1)
        eventually(lambda: "near" in deployment.latest() and named in worker.log, "the other partition to flow")
        second.start()
        eventually(lambda: "far" in deployment.latest(), "the first to catch up")
        second.stop()
        eventually(lambda: worker.log.count(named) == 2, "its loss to be named again")
        deployment.send([record(0, 80, entity="later")], partition=1)
        eventually(lambda: "later" in deployment.latest(), "the other to go on")
        assert (worker.ready(), worker.metric("partitions_leaderless"), "Waiting for it" in worker.log) == (
            True,
            1,
            False,
        )
    finally:
        second.stop()
