"""The live alerts that are open, from what is stored, with no worker and no effect on one."""

from offbeat.base.episodes import Episode
from offbeat.metrics import Metrics
from offbeat.service.context import Context
from offbeat.service.erasures import Erased
from offbeat.service.outputs.ledger import Ledger
from offbeat.service.outputs.ledger_store import LedgerStore
from offbeat.settings import Settings
from offbeat_connectors.log.interface import Log


async def open_alerts(cluster: Log, settings: Settings) -> list[Episode]:
    """Returns each one's latest message. The ledger has those that have outlasted the alerts topic."""
    kafka = settings.topics
    journal = await cluster.partitions(kafka.own("journal"))
    context = Context(settings, kafka, cluster, Metrics(settings), len(journal))
    async with cluster.consumer() as reader:
        ledger = await LedgerStore(context, reader).load() or Ledger()
    for partition in await cluster.partitions(kafka.alerts_topic):
        async for record in cluster.read_all(partition, ledger.places.get(partition.partition, 0)):
            if episode := Episode.from_message(record.value):
                ledger.take(episode, record.timestamp, f"{record.partition}-{record.offset}", ())
    ledger.erase((await Erased.read(cluster, settings)).hides_episode)
    return [message.episode for message in ledger.open.values()]
