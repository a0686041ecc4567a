"""The acknowledgement that an HL7 v2 message asks for."""

import re
import secrets
from datetime import UTC, datetime
from typing import Literal

Outcome = Literal["A", "E", "R"]  # accepted, in error, or rejected unread
_HEADER = re.compile(rb"MSH([^\w\s])([^\w\s]{4,5}?)\1[^\r\n\x0b\x1c]{0,2000}")
_UNREAD = b"MSH|^~\\&"
_WANTED: dict[bytes, str] = {b"AL": "AER", b"NE": "", b"ER": "ER", b"SU": "A"}  # by MSH-15 or MSH-16
_ERRORS = {"E": b"207^Application internal error^HL70357", "R": b"100^Segment sequence error^HL70357"}


def acknowledgement(message: bytes, outcome: Outcome, text: str = "", *, always: bool = False) -> bytes | None:
    """In the message's own separators and character set. None if it asks for none, and not `always`."""
    found = _HEADER.search(message[:4000])
    header, outcome = (found[0], outcome) if found else (_UNREAD, "R")
    bar = header[3:4]
    field = [b"", bar, *header.split(bar)[1:], *[b""] * 20]  # each at its own number
    caret = field[2][:1]
    # In enhanced mode, a commit acknowledgement says just what Offbeat can: that the message is safely stored.
    commit, applied = (_WANTED.get(field[number].strip()) for number in (15, 16))
    if commit and outcome in commit:
        code = f"C{outcome}"
    elif always or outcome in ("AER" if applied is None else applied):
        code = f"A{outcome}"
    else:
        return None
    kind = caret.join([b"ACK", [*field[9].split(caret), b""][1], b"ACK"])
    now, words = f"{datetime.now(UTC):%Y%m%d%H%M%S}+0000".encode(), re.sub(rb"[^\w ,.:]", b" ", text.encode())[:80]
    words = words.translate(bytes.maketrans(marks := bar + field[2], b" " * len(marks)))
    own = [
        now,
        b"",
        kind,
        secrets.token_hex(10).encode(),
        field[11] or b"P",
        field[12] or b"2.5",
        *[b""] * 5,
        field[18],
    ]
    segments = [
        [b"MSH", field[2], field[5], field[6], field[3], field[4], *own],
        [b"MSA", code.encode(), field[10], words],
    ]
    if outcome != "A":
        segments.append([b"ERR", b"", b"", _ERRORS[outcome].replace(b"^", caret), b"E", b"", b"", b"", words])
    return b"".join(bar.join(segment).rstrip(bar) + b"\r" for segment in segments)
