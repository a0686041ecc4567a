"""Lets aiokafka read records whose header names are not UTF-8, as Java's client does.

Brokers accept such names, and C producers can write them. aiokafka raises on one at every fetch, so a single record
would block its partition for good. It has no option for this, hence the reach into its fetcher, and the upper bound
on its version. Other consumers in the process are left as they are. Only the rest of that one fetch is read by the
slower, pure Python reader. Records come as Offbeat's own, which take half the time to make.
"""

from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.consumer import fetcher
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords, _MemoryRecordsPy

from offbeat_connectors.log.interface import Record


def tolerate_any_header_name(consumer: AIOKafkaConsumer) -> None:
    """Gives one started consumer a copy of the method that unpacks fetches, which sees the classes below."""
    names = vars(fetcher) | {"MemoryRecords": _Fetched, "PartitionRecords": _Unpacker}
    unpack = FunctionType(fetcher.Fetcher._proc_fetch_request.__code__, names)
    consumer._fetcher._proc_fetch_request = MethodType(unpack, consumer._fetcher)


class _Fetched(MemoryRecords):  # type: ignore[misc]
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.data = data


class _Unpacker(fetcher.PartitionRecords):  # type: ignore[misc]
    _records: Any

    def __iter__(self) -> Any:
        return self._records_iterator

    @staticmethod
    def _consumer_record(place: TopicPartition, record: Any) -> Record:
        return Record(place[0], place[1], record.offset, record.timestamp, record.key, record.value, record.headers)

    def _unpack_records(self) -> Iterator[Record]:
        try:
            yield from super()._unpack_records()
        except UnicodeDecodeError:
            self._records = _Remainder(self._records.data, self.next_fetch_offset)
            yield from super()._unpack_records()


class _Remainder(_MemoryRecordsPy):  # type: ignore[misc]
    """The batches from the one that holds `offset`."""

    def __init__(self, data: bytes, offset: int) -> None:
        super().__init__(data)
        while _Batch(self._next_slice).next_offset <= offset:
            self._cache_next()

    def next_batch(self) -> "_Batch":
        batch = _Batch(self._next_slice)
        self._cache_next()
        return batch


class _Batch(_DefaultRecordBatchPy):  # type: ignore[misc]
    _buffer: bytearray

    def __iter__(self) -> "_Batch":
        self._maybe_uncompress()
        self._buffer = _Lenient(self._buffer)
        return self


class _Lenient(bytearray):
    """Header names are the only slices of a batch that are decoded."""

    def __getitem__(self, at: Any) -> Any:
        found = super().__getitem__(at)
        return _Lenient(found) if isinstance(at, slice) else found

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)
