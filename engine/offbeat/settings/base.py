"""What every table of settings shares."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from offbeat.base.durations import parse_duration
from offbeat.base.errors import UsageError


def _topic_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", name):
        raise ValueError("use up to 200 letters, digits, dots, underscores and hyphens")
    return name


def _mqtt_filter(wanted: str) -> str:
    if wanted.startswith("$share") or not re.fullmatch(r"(?=.)(?:(?:\+|[^/+#\0]*)/)*(?:[+#]|[^/+#\0]*)", wanted):
        raise ValueError("expected a topic, in which + stands for one whole level and a last # for the rest")
    return wanted


def _web_address(url: SecretStr) -> SecretStr:
    try:
        parts = urlsplit(text := url.get_secret_value())
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"\s", text)
    except ValueError:
        sound = False
    if not sound:
        raise ValueError("expected an address that starts with http:// or https://")
    return url


Duration = Annotated[int, BeforeValidator(parse_duration)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
TopicName = Annotated[str, AfterValidator(_topic_name)]
MqttFilter = Annotated[str, Field(max_length=1000), AfterValidator(_mqtt_filter)]
MqttTopic = Annotated[str, Field(pattern=r"^[^+#\x00$][^+#\x00]*$", max_length=1000)]
Secret = Annotated[SecretStr, Field(min_length=1)]
Url = Annotated[SecretStr, AfterValidator(_web_address)]  # which often holds a password or a token


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    def secret(self, name: str) -> str | None:
        """The setting `name`, or else what is in the file that `name_file` names, less space at its ends."""
        given, path = getattr(self, name), getattr(self, f"{name}_file")
        if given or not path:
            return given.get_secret_value() if given else None
        try:
            text: str = path.read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"cannot read {name}_file, {path}: {getattr(error, 'strerror', 'not UTF-8')}") from None
        if not text:
            raise UsageError(f"{name}_file, {path}, is empty")
        return text
