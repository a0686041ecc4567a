"""Puts an acknowledgement in the journal, and finds what came of it. The API and the command line both do so.

An id does not say which partition has its alert, so all are told. An Engine publishes its `acknowledged` message before
it commits, so once all have committed, an alert with no such message was not open.
"""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing, suppress

from offbeat.base.episodes import Episode
from offbeat.intake.acknowledgements import EndedAlert, UnknownAlert
from offbeat.intake.journal import ENTRIES, Acknowledgement, JournalBatch
from offbeat.settings import KafkaSettings
from offbeat_connectors.log.interface import MAX_RECORD_BYTES, Log, Outgoing, Partition

POLL_SECONDS = 0.1
SEARCHED = 20_000  # of the newest records in each partition of the alerts topic, for an alert's end


async def acknowledge(
    cluster: Log, kafka: KafkaSettings, acknowledgement: Acknowledgement, now: int, seconds: float
) -> Episode | None:
    """Returns the alert's `acknowledged` message, or raises UnknownAlert or EndedAlert.

    Returns None if no Engine has answered in so many seconds. The acknowledgement stays in the journal all the same.
    """
    published = await cluster.bounds(await cluster.partitions(kafka.alerts_topic))
    journal = await cluster.partitions(kafka.own("journal"))
    (record,) = JournalBatch(now, ENTRIES.to_frame(), acknowledgement=acknowledgement).encode(MAX_RECORD_BYTES)
    sent = await cluster.send(Outgoing(part.topic, record, partition=part.partition) for part in journal)
    offsets = dict(zip(journal, sent, strict=True))
    starts = {partition: held.stop for partition, held in published.items()}
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while True:
                settled = await engines_have_passed(cluster, kafka, offsets)
                for message in await _messages_about(cluster, acknowledgement.alert, starts):
                    if message.notice == "acknowledged" and message.acknowledged_by == acknowledgement.by:
                        return message
                if settled:
                    break
                await asyncio.sleep(POLL_SECONDS)
        earlier = await _messages_about(cluster, acknowledgement.alert, dict.fromkeys(starts, -SEARCHED))
        ends = [message for message in earlier if message.end is not None]
        raise EndedAlert(ends[0]) if ends else UnknownAlert
    return None


async def engines_have_passed(cluster: Log, kafka: KafkaSettings, offsets: Mapping[Partition, int]) -> bool:
    """Returns whether these journal records have been applied, and their effects published."""
    marks = await cluster.committed(kafka.own("engine"), list(offsets))
    return all(partition in marks and marks[partition].offset > offset for partition, offset in offsets.items())


async def _messages_about(cluster: Log, alert: str, starts: Mapping[Partition, int]) -> list[Episode]:
    found = []
    for partition, start in starts.items():
        async with aclosing(cluster.read_all(partition, start)) as records:
            found += [Episode.from_message(record.value) async for record in records if record.key == alert.encode()]
    return [message for message in found if message and message.rule]
