"""Records from Confluent's serialisers. The registry is a stand-in that follows Confluent's documented API."""

import asyncio
import base64
import json
import ssl
import uuid
from urllib.parse import unquote, urlsplit

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

from deployment import eventually
from helpers import WARD_TOML, at, offbeat, record
from offbeat_connectors.log.interface import Outgoing, Record, Topic
from offbeat_connectors.registry import client
from others import web_server

FIELDS = {"entity": "string", "time": {"type": "long", "logicalType": "timestamp-millis"}, "variable": "string"}
FIELDS |= {"value": ["null", "double"]}
AVRO = {"type": "record", "name": "Reading", "fields": [{"name": name, "type": kind} for name, kind in FIELDS.items()]}
PROTO = """name: "reading.proto" package: "ward" syntax: "proto3" dependency: "google/protobuf/timestamp.proto"
message_type { name: "Unused" }
message_type { name: "Outer" nested_type { name: "Reading"
  field { name: "entity" number: 1 type: TYPE_STRING }
  field { name: "time" number: 2 type_name: ".google.protobuf.Timestamp" }
  field { name: "variable" number: 3 type: TYPE_STRING }
  field { name: "value" number: 4 type: TYPE_DOUBLE }
  field { name: "close" number: 5 type: TYPE_BOOL }
  field { name: "merge_into" number: 6 type: TYPE_STRING } } }"""


class Schemas:
    def __init__(self):
        self.known, self.down, self.garbled = [], False, set()

    def add(self, subject, schema):
        if not (same := [one for one in self.known if (one["subject"], one["schema"]) == (subject, schema["schema"])]):
            number = len(self.known) + 1
            self.known += (
                same := [schema | {"subject": subject, "id": number, "version": 1, "guid": str(uuid.uuid4())}]
            )
        return same[0]

    def __call__(self, request):
        address = urlsplit(request.path)
        kind, name, *rest = map(unquote, address.path.strip("/").split("/"))
        if self.down:
            return 503, b"<html>"
        if name == "types":
            return 200, ["JSON", "PROTOBUF", "AVRO"]
        if request.command == "POST":
            return 200, self.add(name, json.loads(request.body))
        key, wanted = ("subject", name) if kind == "subjects" else (name[:-1], rest[0])
        for found in (one for one in self.known if str(one[key]) == wanted):
            if found.get("schemaType") == "PROTOBUF" and "format=serialized" not in address.query:
                found = found | {"schema": 'syntax = "proto3"; // as text'}
            return 200, b"{garbled" if found["id"] in self.garbled else found
        return 404, {"error_code": 40403, "message": "Schema not found"}


def serialised(url, topic):
    """A record of each kind, with its headers."""
    registry, pool = SchemaRegistryClient({"url": url}), descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    pool.AddSerializedFile(text_format.Parse(PROTO, descriptor_pb2.FileDescriptorProto()).SerializeToString())
    reading = message_factory.GetMessageClass(pool.FindMessageTypeByName("ward.Outer.Reading"))
    message = reading(entity="protobuf", variable="HR", value=0)
    message.time.FromDatetime(at(0))
    plain = {"time": at(0), "variable": "HR", "value": 70.0}
    in_header = {"schema.id.serializer": header_schema_id_serializer}
    schema = json.dumps({"title": "Reading", "type": "object"})
    cases = [
        (AvroSerializer(registry, json.dumps(AVRO)), plain | {"entity": "avro"}),
        (AvroSerializer(registry, json.dumps(AVRO), conf=in_header), plain | {"entity": "header"}),
        (ProtobufSerializer(reading, registry, {"skip.known.types": False}), message),
        (JSONSerializer(schema, registry), plain | {"entity": "json", "time": at(0).isoformat()}),
    ]
    contexts = [SerializationContext(topic, MessageField.VALUE, []) for _ in cases]
    return [(write(one, context), context.headers) for (write, one), context in zip(cases, contexts, strict=True)]


def test_each_format_is_read_and_an_outage_makes_only_its_own_records_wait(deployment):
    schemas, topic = Schemas(), deployment.kafka.input
    with web_server(schemas) as url:
        deployment.configure(f'{WARD_TOML}[registry]\nurl = "{url}"\n')
        good = serialised(url, topic)
        bad = [(good[0][0][:-3], []), (b"\0\0\0\x09\x09junk", []), (good[2][0][:5] + b"\x02\x7e", [])]
        first = [
            Outgoing(topic, data, None, 0, headers)
            for data, headers in (*bad, *good, (record(0, 1, entity="after"), []))
        ]

        async def send(cluster):
            await cluster.ensure([Topic(topic, 2)])
            await cluster.send([*first, Outgoing(topic, record(0, 1, entity="beside"), None, 1)])

        schemas.down = True
        deployment.on_cluster(send)
        worker = deployment.start()
        eventually(lambda: worker.metric("registry_unavailable") and deployment.latest(), "the wait, and a forecast")
        assert worker.stop() == 0
        assert list(deployment.latest()) == ["beside"]
        assert not deployment.read(deployment.kafka.dead_letter_topic)
        worker = deployment.start()
        eventually(lambda: worker.metric("registry_unavailable"), "the wait")
        schemas.down = False
        eventually(lambda: len(deployment.latest()) == 6, "every record")
        assert "6 readings of 6 entities understood" in offbeat(deployment, "check").stdout
    values = {name: round(own["variables"]["HR"]["value"][0], -1) for name, own in deployment.latest().items()}
    assert values == {"avro": 70, "header": 70, "json": 70, "protobuf": 0, "after": 0, "beside": 0}
    letters = deployment.read(deployment.kafka.dead_letter_topic)
    reasons = {one.value: dict(one.headers)["offbeat.reason"] for one in letters}
    assert reasons == dict(zip((data for data, _ in bad), (b"bad_frame", b"bad_schema", b"bad_frame"), strict=True))
    assert not worker.metric("registry_unavailable")


def unwrapped(url, data):
    async def run():
        async with client.Registry(url, None, ssl.create_default_context()) as registry:
            while (ready := registry.ready([one := Record("t", 0, 0, 0, None, data, [])]))[1] and not registry.problem:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            return registry.problem or ready[2](one)

    return asyncio.run(run())


NESTED = {"type": "record", "name": "N", "fields": [{"name": "next", "type": ["null", "N"]}]}


@pytest.mark.parametrize(
    ("schema", "data", "expected"),
    [
        ({"schema": json.dumps({"type": "array", "items": "null"})}, b"\xfe" + b"\xff" * 7 + b"\x7f", "bad_schema"),
        ({"schema": json.dumps({"type": "array", "items": "int"})}, b"\xfe" + b"\xff" * 7 + b"\x7f", "bad_frame"),
        ({"schema": '"bytes"'}, b"\xfe" + b"\xff" * 7 + b"\x7f", "bad_frame"),
        ({"schema": json.dumps(NESTED)}, b"\2" * 200_000, "bad_schema"),
        ({"schema": "{"}, b"", "bad_schema"),
        ({"schema": "x", "schemaType": "XML"}, b"", "bad_schema"),
        ({"schema": base64.b64encode(b"\xff").decode(), "schemaType": "PROTOBUF"}, b"\0", "bad_schema"),
        ({"schema": '"Loop"', "references": [{"name": "Loop", "subject": "s", "version": 1}]}, b"", "bad_schema"),
        ({"schema": '"Reading"', "references": [{"name": "Reading", "subject": "r", "version": 1}]}, b"\2a\0\2v\0",
         b'{"entity":"a","time":"1970-01-01T00:00:00Z","variable":"v","value":null}'),
    ],
    ids=range(9),
)  # fmt: skip
def test_a_hostile_schema_or_record_is_refused_at_once(schema, data, expected):
    (schemas := Schemas()).add("s", schema)
    schemas.add("r", {"schema": json.dumps(AVRO)})
    with web_server(schemas) as url:
        assert unwrapped(url, b"\0\0\0\0\1" + data) == expected


def test_a_garbled_reply_costs_its_schema_but_a_wrong_address_costs_nothing():
    (schemas := Schemas()).add("r", {"schema": json.dumps(AVRO)})
    schemas.garbled.add(1)
    with web_server(schemas) as url:
        assert unwrapped(url, b"\0\0\0\0\1") == "bad_schema"
    for reply, problem in (((404, b"no"), "registry.url"), ((200, b"<html>"), "registry.url"), ((401, {}), "password")):
        with web_server(lambda request, reply=reply: reply) as url:
            assert problem in unwrapped(url, b"\0\0\0\0\1")
