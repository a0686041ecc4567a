"""A worker of today takes over from one of an earlier release, which was killed with journal after its snapshot."""

import json
import shutil
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from deployment import Deployment, eventually
from formats.write_service import KAFKA, TABLES, group_of
from helpers import offbeat, record
from offbeat_connectors.log.interface import Outgoing, Partition, Topic

FOLDERS = sorted(Path(__file__).parents[1].glob("formats/service-*"))


async def restore(log, group, stored):
    """At the same offsets, which the snapshots refer to."""
    await log.ensure([Topic(*own) for own in Counter(topic for topic, *_ in stored["partitions"]).items()])
    for topic, number, first, records in stored["partitions"]:
        padded = [(None, b"trimmed", [])] * first + records
        await log.send(Outgoing(topic, value, key, number, list(map(tuple, headers))) for key, value, headers in padded)
        await log.trim(Partition(topic, number), first)
    async with log.consumer(group) as reader:
        reader.assign(list(marks := {Partition(*mark[:2]): tuple(mark[2:]) for mark in stored["marks"]}))
        assert await reader.commit(marks)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("journal", ["embedded", "kafka"])
def test_windows_alerts_model_and_replay_store_are_whole(request, tmp_path, folder, journal):
    facts = json.loads((folder / "facts.json").read_text())[journal]
    deployment = Deployment(
        request.getfixturevalue("broker").bootstrap if journal == "kafka" else None, group_of(folder), tmp_path
    )
    request.addfinalizer(deployment.close)
    deployment.configure(TABLES, KAFKA, learning=True)
    if journal == "kafka":
        deployment.on_cluster(
            lambda log: restore(log, group_of(folder), msgspec.msgpack.decode((folder / "topics.msgpack").read_bytes()))
        )
    else:
        (tmp_path / "state").mkdir()
        shutil.copy(folder / "offbeat.sqlite", tmp_path / "state")
    worker = deployment.start(environment={"OFFBEAT_LEARNING__KEEP_CLOSED": "3650d"})  # the samples grow older
    entities = sorted({row[0] for row in facts["readings"]})
    eventually(lambda: worker.metric("replay_readings") == len(facts["readings"]), "the replay store", 60)
    shown = [worker.get("/api/entity", entity=entity).json() for entity in entities]
    held = [
        [own["entity"], time, series["name"], value]
        for own in shown
        for series in own["variables"]
        for time, value in zip(*series["readings"].values(), strict=True)
    ]
    assert sorted(held) == sorted(facts["readings"])
    assert {own["model"] for own in shown} == {facts["model"]}
    assert worker.get("/api/learning").json()["pinned"]
    assert sorted(alert["id"] for own in shown for alert in own["historic"]) == facts["alerts"]
    # None is told again. Readings after the last commit may show one to be worse, which no earlier release said.
    told = [json.loads(one.value) for one in deployment.read(deployment.kafka.alerts_topic)]
    assert sorted(one["id"] for one in told if one.get("notice") != "worse") == facts["alerts"]
    assert all(one["id"] in facts["alerts"] and one["historic"] for one in told if one.get("notice") == "worse")

    assert offbeat(deployment, "erase", entities[0]).returncode == 0
    left = sum(row[0] != entities[0] for row in facts["readings"])
    eventually(lambda: worker.metric("replay_readings") == left, "what the old release stored of it to go", 60)
    assert worker.post(record(0, 80, entity="new")).json()["accepted"] == 1
    assert "Traceback" not in worker.log
