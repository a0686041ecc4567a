"""The MQTT messages that a forecast or an alert becomes, and those that take an entity's away."""

import hashlib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from urllib.parse import quote

from offbeat.base.durations import SECOND, format_duration
from offbeat.service.outputs.ledger import Message
from offbeat.settings import MqttSettings, Settings
from offbeat_connectors.log.interface import Record
from offbeat_connectors.mqtt.publisher import Outgoing

KEPT_DEVICES = 10_000


def _level(name: str | bytes) -> str:
    """Escaped, so that a name cannot add levels or wildcards."""
    return quote(name, safe=":@=,")


def _identity(*names: str) -> str:
    return hashlib.sha256(repr(names).encode()).hexdigest()[:20]


def _literal(name: str) -> str:
    """For a template. Jinja would not join the two halves that an escaped emoji comes in."""
    return json.dumps(name, ensure_ascii=False)


def _template(expression: str, own: str) -> str:
    """Of `own`, a part of the forecast. An erasure's empty message has none, and None is Home Assistant's unknown."""
    return f"{{% set own = {own} if value_json is defined else None %}}{{{{ None if own is none else {expression} }}}}"


@dataclass
class _Device:
    """An entity, as Home Assistant was last told of it."""

    units: dict[str, str | None]  # by variable
    rules: list[tuple[str, str]]  # each one's name and topic
    time: int  # milliseconds


class MqttMessages:
    def __init__(self, settings: Settings, mqtt: MqttSettings) -> None:
        self._settings = settings
        self._mqtt = mqtt
        # A retained forecast lapses with its horizons, so that a closed entity's does not stay for ever.
        self._life = max(settings.forecast.longest // SECOND, 60)
        self._announced: dict[str, _Device] = {}  # by entity
        self._former_rules: set[str] = set()

    def use(self, settings: Settings) -> None:
        """Takes on other rules. Each device is then announced again, with its next forecast."""
        self._former_rules = (self._former_rules | self._settings.alerts.keys()) - settings.alerts.keys()
        self._settings = settings

    def of_forecast(self, record: Record) -> Iterator[Outgoing]:
        if self._mqtt.discovery:
            yield from self._discovery(record)
        yield Outgoing(
            f"{self._mqtt.output}/{_level(record.key or b'')}", record.value or b"", self._mqtt.retain, self._life
        )

    def of_alert(self, record: Record) -> Iterator[Outgoing]:
        yield Outgoing(f"{self._mqtt.alerts}/{_level(record.key or b'')}", record.value or b"")

    def of_rule(self, message: Message) -> Iterator[Outgoing]:
        """An erased entity's end reaches subscribers, and leaves nothing retained."""
        topic = self._rule_topic(message.rule, message.entity)
        if message.erased:
            yield Outgoing(topic, message.body())
            yield Outgoing(topic, b"", retain=True)
        else:
            yield Outgoing(topic, message.body(), self._mqtt.retain, self._life if message.ends else None)

    def clearing(self, entity: str, former_rules: Collection[str]) -> Iterator[Outgoing]:
        """An empty message takes the retained one away."""
        mqtt, rules = self._mqtt, sorted({*self._settings.alerts, *self._former_rules, *former_rules})
        topics = [self._rule_topic(rule, entity) for rule in rules if mqtt.rules]
        topics += [f"{mqtt.output}/{_level(entity)}"] * bool(mqtt.output) + [self._device_topic(entity)] * bool(
            mqtt.discovery
        )
        self._announced.pop(entity, None)
        return (Outgoing(topic, b"", retain=True) for topic in topics)

    def _rule_topic(self, rule: str, entity: str) -> str:
        return f"{self._mqtt.rules}/{_level(rule)}/{_level(entity)}"

    def _device_topic(self, entity: str) -> str:
        return f"{self._mqtt.discovery}/device/offbeat_{_identity(self._mqtt.output, entity)}/config"

    def _state_topic(self, rule: str, entity: str) -> str:
        """A silence brings no forecast, so its problem sensor follows the rule's own topic."""
        if self._settings.alerts[rule].silent_for and self._mqtt.rules:
            return self._rule_topic(rule, entity)
        return f"{self._mqtt.output}/{_level(entity)}"

    def _problem_sensor(self, rule: str, entity: str) -> dict[str, object]:
        topic = self._state_topic(rule, entity)
        sensor = {"platform": "binary_sensor", "name": rule, "device_class": "problem", "state_topic": topic}
        if topic == self._rule_topic(rule, entity):
            return {**sensor, "value_template": _template("('ON' if own == 'open' else 'OFF')", "value_json['state']")}
        # The forecast lists the open alerts, so a rule that has never fired is off, and not unknown.
        live = "value_json.get('alerts', []) | rejectattr('historic', 'true')"
        listed = f"{live} | selectattr('rule', 'eq', {_literal(rule)}) | list"
        return {**sensor, "value_template": _template("('ON' if own else 'OFF')", listed), "expire_after": self._life}

    def _discovery(self, record: Record) -> Iterator[Outgoing]:
        """Home Assistant's: a device for the entity, with a sensor for each variable and horizon, and for each rule."""
        try:
            message = json.loads(record.value or b"")
            entity, units = message["entity"], {name: own.get("unit") for name, own in message["variables"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):  # something else has written to the topic
            return
        rules = [(rule, self._state_topic(rule, entity)) for rule in self._settings.alerts]
        if known := self._announced.get(entity):
            units = known.units | units
            # It is renewed while forecasts come, so that it can lapse once they have stopped.
            if (units, rules) == (known.units, known.rules) and record.timestamp - known.time < 1000 * self._life:
                return
        self._announced[entity] = _Device(units, rules, record.timestamp)
        mqtt = self._mqtt
        parts: dict[str, dict[str, object]] = {}
        if len(self._announced) > KEPT_DEVICES:
            del self._announced[next(iter(self._announced))]
        for variable, unit in units.items():
            entry = f"value_json['variables'].get({_literal(variable)})"
            for place, horizon in enumerate(map(format_duration, self._settings.forecast.horizons)):
                value = f"own['value'][{place}]"
                rounded = f"({value} | round(2) if {value} | abs >= 1 else '%.3g' | format({value}) | float)"
                parts[_identity(mqtt.output, entity, variable, horizon)] = {
                    "platform": "sensor",
                    "name": f"{variable} in {horizon}",
                    "state_topic": f"{mqtt.output}/{_level(entity)}",
                    "value_template": _template(rounded, entry),
                    "expire_after": self._life,
                } | ({"unit_of_measurement": unit} if unit else {})
        for rule in self._settings.alerts:
            parts[_identity(mqtt.output, entity, rule)] = self._problem_sensor(rule, entity)
        device = {"identifiers": [f"offbeat_{_identity(mqtt.output, entity)}"], "name": message.get("label") or entity}
        components = {key: part | {"unique_id": f"offbeat_{key}"} for key, part in parts.items()}
        # A component with nothing but its platform is how Home Assistant is told that one has gone.
        components |= {
            _identity(mqtt.output, entity, rule): {"platform": "binary_sensor"} for rule in self._former_rules
        }
        config = {"device": device, "origin": {"name": "Offbeat"}, "components": components}
        yield Outgoing(self._device_topic(entity), json.dumps(config).encode(), retain=True, seconds=2 * self._life)
