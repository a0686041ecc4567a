"""Fetches schemas in the background, by Confluent's REST API. While the registry is away, their records wait."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Self
from urllib.parse import quote

import httpx

from offbeat_connectors.errors import Outage
from offbeat_connectors.formats.rows import Payload
from offbeat_connectors.log.interface import Record
from offbeat_connectors.readings import Fault
from offbeat_connectors.registry.framing import split
from offbeat_connectors.registry.schemas import Reader, Reference, reader_for
from offbeat_connectors.web import fetch

log = logging.getLogger("offbeat")
KEPT_SCHEMAS, AT_ONCE, MAX_REFERENCES = 4096, 32, 100
RETRY_SECONDS, DOUBT_SECONDS = 1.0, 60.0  # after an outage; before a schema that was not found is sought again
NAME = "the schema registry"


class Registry:
    def __init__(self, url: str, login: tuple[str, str] | None, tls: ssl.SSLContext) -> None:
        self._url, self._client = url.rstrip("/"), httpx.AsyncClient(auth=login, verify=tls, trust_env=False)
        self._readers: dict[str, Reader | float] = {}  # by path. For one that is unusable, when that was found.
        self._fetching: dict[str, asyncio.Task[None]] = {}
        self.problem: str | None = None  # fit to show to a user

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        for task in self._fetching.values():
            task.cancel()
        await self._client.aclose()

    def knows(self, path: str) -> bool:
        """If not, it is sought."""
        found = self._readers.get(path, -DOUBT_SECONDS)
        if known := callable(found) or time.monotonic() - found < DOUBT_SECONDS:
            return known
        if path not in self._fetching and len(self._fetching) < AT_ONCE:
            self._fetching[path] = asyncio.create_task(self._learn(path))
        return False

    def ready(self, records: Sequence[Record]) -> tuple[int, str | None, Callable[[Record], Payload]]:
        """How many of the first can be unwrapped now, the schema that the next waits for, and what unwraps them."""
        paths = [(framed := split(record)) and framed[0] for record in records]
        unknown = [path for path in dict.fromkeys(paths) if path and not self.knows(path)]
        readers = {path: self._readers.get(path) for path in set(paths) if path}

        def unwrap(record: Record) -> Payload:
            if (framed := split(record)) is None:
                return record.value
            if not callable(read := readers[framed[0]]):
                return Fault.BAD_SCHEMA
            try:
                return read(framed[1])
            except Exception:  # the libraries raise whatever the bytes lead them into
                return Fault.BAD_FRAME

        return (paths.index(unknown[0]), unknown[0], unwrap) if unknown else (len(records), None, unwrap)

    async def _learn(self, path: str) -> None:
        try:
            found: Reader | float = time.monotonic()
            try:
                references: dict[str, Reference | None] = {}
                schema = await self._schema(path, references)
                arguments = schema.get("schemaType", "AVRO"), schema["schema"], list(filter(None, references.values()))
                found = await asyncio.to_thread(reader_for, *arguments)
            except Outage:
                raise
            except Exception:  # it is absent, or the libraries cannot make sense of it
                await self._insist_on_health()
            self._readers.pop(path, None)
            self._readers[path], self.problem = found, None
            unusable = (known for known, own in self._readers.items() if not callable(own) and known != path)
            for old in list(islice(unusable, max(len(self._readers) - KEPT_SCHEMAS, 0))):
                del self._readers[old]
            if len(self._readers) > KEPT_SCHEMAS:
                del self._readers[next(iter(self._readers))]
        except Outage as error:
            if self.problem != str(error):
                log.error("%s, so records wait for their schemas", error)
            self.problem = str(error)
            await asyncio.sleep(RETRY_SECONDS)
        finally:
            del self._fetching[path]

    async def _schema(self, path: str, references: dict[str, Reference | None]) -> dict[str, Any]:
        """Adds what it refers to, at any remove, each after what that refers to."""
        schema: dict[str, Any] = await self._get(path)
        if schema.get("schemaType") == "PROTOBUF":
            schema = await self._get(path, format="serialized")
        for used in schema.get("references") or () if schema.get("schemaType") != "JSON" else ():
            place = f"subjects/{quote(used['subject'], safe='')}/versions/{int(used['version'])}"
            if place not in references:
                if len(references) >= MAX_REFERENCES:
                    raise ValueError("it has too many references")
                references[place] = None
                text = (await self._schema(place, references))["schema"]
                del references[place]
                references[place] = used["name"], text
        return schema

    async def _get(self, path: str, **query: str) -> Any:
        query |= {"deleted": "true"} if path.startswith("subjects") else {}
        status, answer = await fetch(self._client, "GET", f"{self._url}/{path}", NAME, params=query)
        if status in (401, 403):
            raise Outage(f"{NAME} refused registry.username and registry.password")
        if status >= 500 or status in (408, 429):
            raise Outage(f"{NAME} answered with status {status}")
        return answer if status == 200 else None

    async def _insist_on_health(self) -> None:
        """A proxy's error page or a wrong address would make every schema look absent."""
        with suppress(TypeError):
            if "AVRO" in list(await self._get("schemas/types")):
                return
        raise Outage("registry.url does not answer as a schema registry does")
