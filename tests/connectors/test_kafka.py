"""The Kafka connector by itself."""

import asyncio

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy

from deployment import eventually
from offbeat_connectors.log import kafka
from offbeat_connectors.log.interface import Outgoing, Partition, Topic


def test_keys_are_forgotten_and_keep_their_partitions(deployment, monkeypatch):
    topic, keys = deployment.kafka.output, [b"bed %d" % number for number in range(20)]
    monkeypatch.setattr(kafka, "KEY_SECONDS", 0)

    async def send(cluster):
        await cluster.ensure([Topic(topic, 4)])
        for some in (keys, keys[:3]):
            await cluster.send(Outgoing(topic, b"{}", key) for key in some)

    deployment.on_cluster(send)
    assert kafka._hash.cache_info().currsize == 3
    records = deployment.read(topic)
    assert len(records) == 23
    assert len({(record.key, record.partition) for record in records}) == 20


def test_a_member_that_has_lost_its_place_cannot_commit_though_the_group_is_empty(deployment):
    partition = Partition(deployment.kafka.input, 0)
    assigned, tried = asyncio.Event(), asyncio.Event()

    class Listener:
        async def revoked(self):
            if assigned.is_set():
                await tried.wait()  # as a worker does, while it makes its last report

        async def assigned(self, partitions):
            assigned.set()

    async def commit(cluster):
        await cluster.ensure([Topic(partition.topic, 1)])
        async with cluster.consumer(deployment.kafka.group) as reader:
            reader.subscribe([partition.topic], Listener())
            await assigned.wait()
            accepted = [await reader.commit({partition: 1})]
            await reader._consumer._coordinator._maybe_leave_group()
            accepted.append(await reader.commit({partition: 2}))
            tried.set()
        return accepted, (await cluster.committed(deployment.kafka.group, [partition]))[partition].offset

    assert deployment.on_cluster(commit) == ([True, False], 1)


class Latin1(str):
    def encode(self, encoding):
        return super().encode("latin-1")


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_header_name_that_is_not_utf8_loses_no_record_and_admits_no_aborted_one(deployment, monkeypatch, compression):
    for module in ("producer", "message_accumulator"):  # the compiled builder takes no subclass of str
        monkeypatch.setattr(f"aiokafka.producer.{module}.DefaultRecordBatchBuilder", _DefaultRecordBatchBuilderPy)
    topic = deployment.kafka.input
    options = {"transactional_id": topic, "compression_type": compression, "linger_ms": 50}

    async def send(cluster):
        await cluster.ensure([Topic(topic, 1)])
        async with AIOKafkaProducer(bootstrap_servers=deployment.bootstrap, **options) as producer:
            for name in ("aborted 1", "plain 1", "odd 1", "aborted 2", "plain 2", "odd 2"):
                await producer.begin_transaction()
                for place in range(3):
                    header = Latin1("Gerät") if place == 1 and "plain" not in name else "Gerät"
                    await producer.send(topic, f"{name}.{place}".encode(), headers=[(header, b"x")])
                await producer.flush()
                await (producer.abort_transaction if "aborted" in name else producer.commit_transaction)()

    deployment.on_cluster(send)
    wanted = [f"{name}.{place}" for name in ("plain 1", "odd 1", "plain 2", "odd 2") for place in range(3)]
    records = eventually(lambda: len(found := deployment.read(topic)) >= len(wanted) and found, "the last commit")
    assert [record.value.decode() for record in records] == wanted
    assert [record.headers[0][0] for record in records[3:6]] == ["Gerät", "Ger\N{REPLACEMENT CHARACTER}t", "Gerät"]
