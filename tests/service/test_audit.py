"""What a running service keeps, and what its audit gives."""

import json
from datetime import UTC, datetime

from deployment import eventually
from helpers import WARD_TOML, offbeat, record
from offbeat.base.arrays import FOREVER, key_of
from offbeat.learning import state
from offbeat.service import audit
from offbeat.service.erasures import Erased, read_secrets
from offbeat.service.topics import ensure_topics
from offbeat_connectors.log import chunks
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


def test_a_closed_stay_lapses_from_every_snapshot_of_the_learner_with_no_more_traffic(alone):
    alone.configure(f'{WARD_TOML}[learning]\nkeep_closed = "1s"\n', learning=True)
    worker = alone.start()
    readings = [record(hour, 80, entity=name) for name in ("closed", "open") for hour in range(5)]
    assert worker.post(b"\n".join(readings)).json()["accepted"] == 10
    secrets = alone.on_cluster(lambda cluster: read_secrets(cluster, alone.settings))

    def keys_in_snapshots():
        joiner = chunks.Joiner()
        wholes = (joiner.add(one.offset, one.value) for one in alone.read(alone.kafka.own("learner-snapshots")))
        learners = (state.load(data, alone.settings, secrets) for _, data in filter(None, wholes))
        return [set(learner.replay.rows()["entity"].tolist()) for learner in learners]

    eventually(lambda: worker.metric("replay_readings") == 10, "the replay store")
    assert offbeat(alone, "erase", "stranger").returncode == 0  # which has the Learner take snapshots
    assert keys_in_snapshots()[-1] == {key_of("closed"), key_of("open")}
    worker.post(record(5, None, None, "closed", close=True))
    eventually(lambda: keys_in_snapshots() == [{key_of("open")}] * 2, "the stay to lapse", 120)
