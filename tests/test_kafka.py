"""The Kafka connector by itself."""

from offbeat_connectors import kafka
from offbeat_connectors.log import Outgoing, Topic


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
