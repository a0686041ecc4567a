"""Creates a topic as safely as the cluster allows."""

import logging
from collections.abc import Mapping

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.log.interface import Topic
from offbeat_connectors.log.kafka_errors import retried

log = logging.getLogger("offbeat.kafka")
REPLICAS = 3
_REFUSED_SETTINGS = (errors.PolicyViolationError, errors.InvalidConfigurationError, errors.InvalidRequestError)


async def create_topic(admin: AIOKafkaAdminClient, topic: Topic, fewest_replicas: int) -> None:
    """It asks for three replicas, and then for fewer. Counting brokers would miss one that is down just now."""
    replicas, dropped = REPLICAS, set[str]()
    while True:
        # With one replica in step, "acknowledged by all replicas" would mean by one.
        wanted = {**topic.configs, **({"min.insync.replicas": "2"} if replicas >= 3 else {})}
        configs = {key: setting for key, setting in wanted.items() if key not in dropped}
        error, reason = await _request(admin, topic, replicas, configs)
        if error in (errors.NoError, errors.TopicAlreadyExistsError):
            return
        refusal = f'Kafka refused to create the topic "{topic.name}": {reason.rstrip(".")}'
        if error is errors.InvalidReplicationFactorError and replicas > fewest_replicas:
            replicas -= 1
        elif error in _REFUSED_SETTINGS and configs:
            unwanted = (
                [key for key in configs if key in reason]
                or [key for key in configs if key.startswith("segment.")]
                or list(configs)
            )
            log.warning("%s. Trying without %s.", refusal, ", ".join(unwanted))
            dropped.update(unwanted)
        elif error.retriable or error is errors.InvalidReplicationFactorError:
            raise Outage(refusal)
        else:
            raise ConnectorError(f"{refusal} ({error.message}); allow that, or create the topic by hand")


async def _request(
    admin: AIOKafkaAdminClient, topic: Topic, replicas: int, configs: Mapping[str, str]
) -> tuple[type[errors.BrokerResponseError], str]:
    reply = await retried(
        lambda: admin.create_topics([NewTopic(topic.name, topic.partitions, replicas, None, configs)])
    )
    ((_, code, *words),) = reply.topic_errors
    error = errors.for_code(code)
    return error, (words and words[0]) or error.description
