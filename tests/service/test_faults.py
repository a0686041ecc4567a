"""Many workers, stalls, gaps and outages, through a real Apache Kafka."""

import signal
from dataclasses import replace
from functools import partial

import msgspec
import pytest
from aiokafka.admin import NewPartitions

from deployment import eventually
from faults.audit import audit
from faults.pages import CLOSE, READING, RULES, Entry, audit_pages
from faults.receiver import Receiver
from faults.run import KAFKA, Run, alert_tables
from faults.script import plain, recent
from helpers import WARD_TOML, make_settings, micros, record
from offbeat import Pipeline
from offbeat.base.archive import pack, unpack
from offbeat.demo import ward
from offbeat.forecasting.calibration import Calibration
from offbeat.forecasting.forecaster import Forecaster
from offbeat.learning.release import Release
from offbeat.learning.versions import Catalogue
from offbeat.metrics import Metrics
from offbeat.service.context import Context
from offbeat.service.learning.releases import ReleaseReader, ReleaseWriter, send_command
from offbeat.service.snapshots import Snapshots
from offbeat.service.topics import ensure_topics
from offbeat_connectors.log.interface import Outgoing, Partition, Topic

ENTITIES = [f"bed {n}&?" for n in range(12)]


def test_a_short_chaos_run_passes_an_audit_that_can_fail(broker, deployment, ward_model, model_dir):
    receiver = Receiver()
    deployment.configure(WARD_TOML + alert_tables(receiver), KAFKA)
    readings = plain(ward.readings(beds=20, hours=400, seed=6), deployment.settings, seed=0)
    readings = recent(readings, deployment.settings, seed=0)
    faults = ["full_disk", "stall", "wipe", "receiver_down", "join_or_leave", "broker_kill", "join_or_leave"]
    trace = (run := Run(broker, deployment, receiver, model_dir, seed=0, rest=0.8)).play(readings, 200, faults)
    assert run.events["merges"]
    check = partial(audit, forecaster=Forecaster(deployment.settings, ward_model), recompute=True)
    assert not any(check(trace)["faults"].values()), check(trace)

    def found(**change):
        return {name for name, count in check(replace(trace, **change))["faults"].items() if count}

    first = trace.forecasts[0]
    wrong = first | {"variables": {name: one | {"value": one["lower"]} for name, one in first["variables"].items()}}
    assert found(forecasts=[wrong], dead_letters=set(), applied=trace.applied + 1) == {
        *("forecasts_that_differ", "entities_behind", "bad_not_dead_lettered", "applied_less_sent")
    }
    assert found(delivered=[], erased=[first["entity"]]) >= {"alerts_undelivered", "crossings_with_no_alert"} | {
        *("erasures_with_no_receipt", "silences_with_no_page")
    }

    def told(change):
        return found(delivered=[changed for one in trace.delivered if (changed := change(one))])

    assert "alerts_not_ended_once" in told(lambda one: one["reason"] != "closed" and one)
    assert told(lambda one: one | {"reason": one["reason"] and "recovered"}) == {"ends_with_a_wrong_reason"}
    assert told(lambda one: one | {"historic": True}) == {"historic_pages"}
    assert "readings_lost" in found(forecasts=[first], inputs=trace.inputs | {(0, 10**9): record(0, 1)})


def test_the_audit_of_pages_finds_an_escalation_that_was_not_announced():
    settings = make_settings(alerts={"low": RULES["low"]}).without_learning()
    pipeline, entries = Pipeline(settings), []
    for hour, value in enumerate([64, 60, 38, None]):
        sent = record(hour, value, "MAP", close=value is None)
        pipeline.feed([sent], now := micros(hour))
        entry = Entry(pipeline.engine.offset, now, now, READING, now, "MAP", value)
        entries.append(entry._replace(action=CLOSE, variable=None) if value is None else entry)
    messages = msgspec.json.decode(msgspec.json.encode([episode.message() for episode in pipeline.news]))

    def found(delivered):
        _, faults = audit_pages({"a": entries}, [], delivered, settings.forecast.lookback, micros(9))
        return {kind: count for kind, count in faults.items() if count and kind != "silences_with_no_page"}

    assert [message["notice"] for message in messages] == ["opened", "worse", "ended"]
    assert found(messages * 2) == {}
    assert found(messages[::2]) == {"escalations_unannounced": 1}


def test_two_workers_answer_for_each_other_share_one_learner_and_take_over(deployment, ward_model, model_dir):
    deployment.configure(WARD_TOML, learning=True)
    # Only one of them has the model, and either may come to host the Learner.
    workers = [deployment.start(wait=False), deployment.start("-m", model_dir, wait=False)]
    # Each entity's readings go to two partitions, as when its producers hash keys differently.
    for partition in (0, 1):
        deployment.send([record(partition, 80, f"v{partition}", name) for name in ENTITIES], partition)

    def sharing():
        counts = [worker.ready() and worker.metric("window_readings") for worker in workers]
        return all(counts) and sum(counts) == 2 * len(ENTITIES)

    def ask(worker, name, follow=False):
        return worker.get("/api/forecast", follow, entity=name, horizon="90m")

    eventually(sharing, "both to share the work")
    for name in ENTITIES:
        assert sorted(ask(worker, name).status_code for worker in workers) == [200, 307]
        reply = ask(workers[0], name, follow=True).json()
        assert (reply["entity"], sorted(reply["variables"]), len(reply["times"])) == (name, ["v0", "v1"], 1)
    assert [ask(worker, "nobody", follow=True).status_code for worker in workers] == [404, 404]

    eventually(lambda: sum(worker.metric("learner_active") for worker in workers) == 1, "one Learner")
    other, host = sorted(workers, key=lambda worker: worker.metric("learner_active"))

    def pin(version, serving):
        deployment.on_cluster(lambda cluster: send_command(cluster, deployment.kafka, "pin", version))
        eventually(lambda: all(worker.metric("model_info", model=version) for worker in serving), "the pin")

    eventually(lambda: workers[0].metric("model_info", model=ward_model.version), "the model to reach the other")
    pin("baseline", workers)
    lost = next(name for name in ENTITIES if ask(host, name).status_code == 200)
    host.process.send_signal(signal.SIGSTOP)
    eventually(lambda: other.metric("learner_active") and other.metric("entities") == len(ENTITIES), "the takeover")
    assert other.metric("model_info", model="baseline")
    pin(ward_model.version, [other])
    deployment.send([record(2, 81, "v2", lost)])
    eventually(lambda: "v2" in deployment.latest()[lost]["variables"], "a forecast from the whole window")
    host.process.send_signal(signal.SIGCONT)
    woken = ask(host, lost, follow=True)
    assert woken.status_code == 503 or sorted(woken.json()["variables"]) == ["v0", "v1", "v2"]
    eventually(lambda: host.ready() and host.metric("model_info", model=ward_model.version), "it to rejoin")
    assert [worker.stop() for worker in workers] == [0, 0]
    release = deployment.on_cluster(lambda cluster: ReleaseReader(cluster, deployment.kafka).catch_up())
    assert (release.catalogue.serving, release.catalogue.pinned) == (ward_model.version, True)


def test_short_retention_new_partitions_and_gaps(deployment):
    kafka = deployment.kafka

    def values():
        return sorted(deployment.latest().get("a", {}).get("variables", ()))

    def trim(topic, partition, before=-1):
        deployment.on_cluster(lambda cluster: cluster.trim(Partition(topic, partition), before))

    deployment.send([record(0, 1, "first"), record(0, 1, entity="idle")], partition=0)
    worker = deployment.start()
    deployment.on_cluster(lambda cluster: cluster._admin.create_partitions({kafka.input: NewPartitions(5)}))
    deployment.send([record(1, 1, "second")], partition=4)
    eventually(lambda: values() == ["first", "second"], "the new partition to be read")
    eventually(lambda: deployment.committed(5) == 3, "commits, although one entity is idle")
    assert worker.stop() == 0

    deployment.send([record(2, 1, "deleted")] * 2 + [record(2, 1, "third")], partition=0)
    trim(kafka.input, 0, before=4), trim(kafka.input, 4)
    deployment.on_cluster(lambda cluster: send_command(cluster, kafka, "pin", "baseline"))
    trim(kafka.own("evidence"), 0)
    worker = deployment.start()
    eventually(lambda: values() == ["first", "second", "third"], "a window that reaches past the input's retention")
    assert worker.metric("gap_records_total", topic=kafka.input) == 2
    eventually(lambda: worker.metric("gap_records_total", topic=kafka.own("evidence")), "the Learner's gap")
    assert "offsets 2 to 3 were deleted before they were read" in worker.log


def test_a_worker_waits_for_a_broker_that_is_away(broker, deployment):
    first = deployment.start()
    deployment.send([record(0, 1, "before")])
    eventually(deployment.latest, "a forecast")
    broker.process.kill(), broker.stop()
    try:
        second = deployment.start(wait=False)
        eventually(lambda: first.status() == second.status() == "waiting for Kafka", "both to say so")
        assert (first.get("/readyz").status_code, first.metric("ready"), first.get("/healthz").status_code) == (
            503,
            0,
            200,
        )
        assert first.get("/api/forecast", entity="a").status_code == 503
        assert "check kafka.bootstrap" in second.log
    finally:
        broker.start()
    eventually(lambda: first.ready() and second.ready(), "both to resume")
    deployment.send([record(1, 1, "after")])
    eventually(lambda: len(deployment.latest()["a"]["variables"]) == 2, "a forecast from the whole window")


@pytest.fixture
def stores(deployment):
    """Runs a coroutine that takes a function which makes a worker's Snapshots, a consumer and the context."""
    kafka = deployment.kafka

    def run(scene):
        async def play(cluster):
            context = Context(deployment.settings, kafka, cluster, Metrics(deployment.settings), 1)
            await ensure_topics(cluster, deployment.settings)
            source = Partition(kafka.own("evidence"), 0)
            await cluster.send([Outgoing(source.topic, b"record")] * 10)
            async with cluster.consumer() as consumer:
                make = partial(Snapshots, context, context.compute, source, kafka.own("learner-snapshots"))
                await scene(make, consumer, context)

        deployment.on_cluster(play)

    return run


async def save(snapshots, offset, term=0):
    await snapshots.save(lambda: [pack("learner", {"offset": offset, "term": term}, {})], offset)


def gaps(context):
    return context.metrics.gaps.labels(context.kafka.own("evidence"))._value.get()


@pytest.mark.parametrize(("late", "newer"), [((3, 0), (6, 0)), ((6, 1), (6, 2))], ids=["engine", "learner"])
def test_a_stalled_workers_late_snapshot_overwrites_nothing(stores, late, newer):
    async def scene(make, consumer, context):
        stalled, successor = make(), make()
        await save(stalled, 1)
        await successor.restore(consumer)
        await save(successor, 4, newer[1])
        await save(successor, *newer)
        await save(stalled, *late)
        assert not await stalled.untouched(consumer)
        restored = await make().restore(consumer)
        header = unpack(restored.data, "learner")[0]
        assert ((header["offset"], header["term"]), restored.resume_at, gaps(context)) == (newer, 7, 0)
        # The journal no longer reaches back to an Engine's late one, so the short cut must not take it.
        assert ((await make().restore(consumer, any_will_do=True)).resume_at, gaps(context)) == (7, 0)

    stores(scene)


def test_a_worker_that_stalls_while_restoring_does_not_resume_with_a_hole(stores):
    async def scene(make, consumer, context):
        owner, ask = make(), consumer.beginning_offsets
        await save(owner, 1)

        async def after_a_stall(partitions):
            while owner.offset < 7:
                await save(owner, owner.offset + 3)
            return await ask(partitions)

        consumer.beginning_offsets = after_a_stall
        restored = await make().restore(consumer)
        assert (unpack(restored.data, "learner")[0]["offset"], restored.resume_at, gaps(context)) == (7, 8, 0)

    stores(scene)


def test_a_damaged_snapshot_gives_way_to_the_one_before_and_a_lost_one_is_a_gap(stores):
    async def scene(make, consumer, context):
        owner, home = make(), Partition(context.kafka.own("learner-snapshots"), 0)
        await save(owner, 1), await save(owner, 4)
        *_, newest = [found.value async for found in context.cluster.read_all(home)]
        await context.cluster.send([Outgoing(home.topic, newest.replace(b'"offset": 4', b'"offset": 8'))])
        assert ((await make().restore(consumer, any_will_do=True)).resume_at, gaps(context)) == (5, 0)
        await context.cluster.trim(home, -1)
        assert ((await make().restore(consumer)).data, gaps(context)) == (None, 2)

    stores(scene)


def test_a_stalled_learners_late_release_is_not_served(deployment):
    async def scene(cluster):
        await ensure_topics(cluster, deployment.settings)
        stalled, successor = (ReleaseWriter(cluster, deployment.kafka) for _ in range(2))
        terms = await stalled.claim(), await successor.claim()
        await successor.publish(Release(Catalogue(pinned=True), None, Calibration(), terms[1]))
        await stalled.publish(Release(Catalogue(), None, Calibration(), terms[0]))
        return await ReleaseReader(cluster, deployment.kafka).catch_up()

    assert deployment.on_cluster(scene).catalogue.pinned


def test_a_coordinator_that_is_still_loading_is_not_taken_for_a_new_group(deployment):
    async def scene(cluster):
        await ensure_topics(cluster, deployment.settings)
        partition, ask = Partition(deployment.kafka.input, 0), cluster._admin.list_consumer_group_offsets
        async with cluster.consumer(deployment.kafka.group) as consumer:
            consumer.assign([partition])
            await consumer.commit({partition: 7})

        async def loading(*arguments, **options):
            cluster._admin.list_consumer_group_offsets = ask
            return {}  # what aiokafka makes of COORDINATOR_LOAD_IN_PROGRESS

        cluster._admin.list_consumer_group_offsets = loading
        return (await cluster.committed(deployment.kafka.group, [partition]))[partition].offset

    assert deployment.on_cluster(scene) == 7


def test_a_topic_that_would_expire_state_is_pointed_out(deployment, caplog):
    async def scene(cluster):
        await cluster.ensure([Topic(deployment.kafka.own("versions"), 1)])
        await ensure_topics(cluster, deployment.settings)

    deployment.on_cluster(scene)
    assert [entry.getMessage().partition(": ")[2] for entry in caplog.records] == [
        f"set retention.ms=-1 on the topic {deployment.kafka.own('versions')}"
    ]
