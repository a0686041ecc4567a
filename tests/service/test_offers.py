import asyncio

import numpy as np
import pytest

from deployment import eventually
from helpers import WARD_TOML
from offbeat_connectors.log.group import Member
from offbeat_connectors.log.interface import Outgoing, Partition, Record, Topic


class Listener:
    def __init__(self):
        self.heard, self.adoptions = [], 0

    async def adopt(self, partitions):
        self.adoptions += 1
        return dict.fromkeys(partitions, len(self.heard))

    async def handle(self, polled):
        self.heard += [int(record.value) for records in polled.values() for record in records]

    async def release(self, *, stopping):
        pass

    def patience(self):
        return 0.05


def with_member(deployment, script):
    async def run(cluster):
        await cluster.ensure([Topic(partition.topic, 1)])
        async with cluster.consumer(partition.topic) as consumer:
            member, stop = Member(consumer, [partition.topic], size=8, deadline=0), asyncio.Event()
            running = asyncio.create_task(member.run(listener, stop))
            await asyncio.to_thread(eventually, lambda: member.active, "the partition")

            async def write(number, offered):
                (offset,) = await cluster.send([Outgoing(partition.topic, b"%d" % number, partition=0)])
                if offered:
                    member.offer(Record(*partition, offset, 0, None, b"%d" % number, []))

            async def heard(count):
                await asyncio.to_thread(eventually, lambda: len(listener.heard) >= count, "the records", 30)

            await script(member, write, heard, lambda before: cluster.trim(partition, before))
            stop.set()
            await running

    deployment.configure(WARD_TOML)
    listener, partition = Listener(), Partition(deployment.kafka.own("offered"), 0)
    deployment.on_cluster(run)
    return listener


@pytest.mark.parametrize("sole_writer", [False, True])
def test_own_and_other_writers_records_come_once_and_in_order(deployment, sole_writer):
    async def script(member, write, heard, trim):
        member.sole_writer = sole_writer
        for number, chance in enumerate(np.random.default_rng(0).random(200)):
            await write(number, offered=chance < 0.8)
        await heard(200)

    assert with_member(deployment, script).heard == list(range(200))


def test_offers_need_no_poll_and_trimming_them_loses_nothing(deployment):
    async def script(member, write, heard, trim):
        member.hold(True)
        for number in range(5):
            await write(number, offered=True)
        await heard(5)
        await trim(4)
        member.consumer.seek(*member.active, 0)
        member.hold(False)
        await write(5, offered=False)
        await heard(6)

    listener = with_member(deployment, script)
    assert (listener.heard, listener.adoptions) == (list(range(6)), 1)
