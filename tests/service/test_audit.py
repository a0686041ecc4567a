"""Deployments that publish to the same topics, on a real broker."""

import json
from datetime import UTC, datetime

from deployment import eventually
from helpers import WARD_TOML, record
from offbeat.base.arrays import FOREVER
from offbeat.service import audit
from offbeat.service.erasures import Erased
from offbeat.service.topics import ensure_topics
from offbeat_connectors.log.interface import Outgoing, Topic


def test_an_audit_gives_only_what_its_own_deployment_published(deployment):
    deployment.configure(WARD_TOML, f'dead_letter = "{deployment.name}-dead"\n')
    first = deployment.settings
    second, upgraded = (
        first.model_copy(update={"kafka": first.kafka.model_copy(update={"group": f"{deployment.name}-{name}"})})
        for name in ("second", "upgraded")
    )
    now = datetime.now(UTC).isoformat()
    unsigned = json.dumps({"entity": "a", "origin": now, "issued_at": now, "offset": 99}).encode()

    async def prepare(cluster):
        await cluster.ensure([Topic(upgraded.topics.own("versions"), 1)])  # as an earlier release left it
        await ensure_topics(cluster, upgraded)
        await ensure_topics(cluster, second)
        await cluster.send([Outgoing(first.topics.output, unsigned, b"a")])

    def audited(settings):
        async def read(cluster):
            kafka = settings.topics
            erased = await Erased.read(cluster, settings)
            topics = kafka.output, kafka.dead_letter_topic
            found = [one.value for topic in topics async for one in audit.published(cluster, kafka, erased, topic)]
            return found, await audit.ForecastArchive(cluster, kafka, erased).newest("a", FOREVER, "origin")

        return deployment.on_cluster(read)

    deployment.on_cluster(prepare)
    deployment.send([record(0, 80), b"junk"], partition=0)
    deployment.start()
    eventually(lambda: len(deployment.read(first.topics.output)) == 2, "a forecast")
    eventually(lambda: deployment.read(first.topics.dead_letter_topic), "a dead letter")
    forecast = deployment.read(first.topics.output)[1].value
    assert audited(first) == ([forecast, b"junk"], forecast)
    assert audited(second) == ([], None)
    assert audited(upgraded) == ([unsigned], unsigned)
