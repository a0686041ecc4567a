"""Kafka's errors as Offbeat's: which are worth another try, and which name a refusal."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from aiokafka import errors

from offbeat_connectors.errors import ConnectorError, Outage

Result = TypeVar("Result")
TRIES, RETRY_SECONDS = 5, 0.2
CLOSED = "the handler is closed"  # uvloop's RuntimeError for a write to a lost connection, which aiokafka lets through
# Waiting does not mend these.
FORBIDDEN = (
    *(errors.TopicAuthorizationFailedError, errors.GroupAuthorizationFailedError),
    *(errors.ClusterAuthorizationFailedError, errors.SaslAuthenticationFailed, errors.PolicyViolationError),
    *(errors.MessageSizeTooLargeError, errors.RecordListTooLargeError, errors.RecordTooLargeError),
    *(errors.InvalidSessionTimeoutError, errors.InconsistentGroupProtocolError, errors.UnsupportedVersionError),
)


@contextmanager
def translated(action: str | Callable[[], str]) -> Iterator[None]:
    """`action` completes "Kafka refused to ...", and names the topic or the group."""
    try:
        yield
    except FORBIDDEN as error:
        what, resource = action if isinstance(action, str) else action(), error.args[0] if error.args else ""
        named = (
            isinstance(error, errors.TopicAuthorizationFailedError | errors.GroupAuthorizationFailedError) and resource
        )
        reason = getattr(error, "message", type(error).__name__) + (f" for {resource}" if named else "")
        raise ConnectorError(f"Kafka refused to {what}: {reason}") from error
    except (errors.KafkaError, TimeoutError, ConnectionError, RuntimeError) as error:
        if not isinstance(error, errors.KafkaError | OSError) and CLOSED not in str(error):
            raise
        what = action if isinstance(action, str) else action()
        raise Outage(f"Kafka failed to {what}: {type(error).__name__}") from error


async def retried(request: Callable[[], Awaitable[Result]]) -> Result:
    """The admin client tries nothing twice, though it may have picked a broker that is down, or one that hangs up
    because a SASL session has expired."""
    for _ in range(TRIES - 1):
        try:
            return await request()
        except errors.KafkaError as error:
            if not error.retriable:
                raise
        await asyncio.sleep(RETRY_SECONDS)
    return await request()
