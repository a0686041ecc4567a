"""Encrypts what is stored about entities for long, so that knowing a name is not enough to find its readings."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from offbeat.base.archive import Pieces
from offbeat.base.errors import StateError

NONCE_BYTES = 12
STEP_BYTES = 2**20  # at a time, so that other threads get the interpreter in between


def _key(secret: bytes, purpose: bytes) -> bytes:
    return hmac.digest(secret, purpose, hashlib.sha256)


def fingerprint(secret: bytes, entity: str) -> str:
    return hmac.digest(_key(secret, b"names"), entity.encode(), hashlib.sha256)[:16].hex()


def seal(secret: bytes, pieces: Pieces) -> bytearray:
    """AES-256-GCM: the nonce, the text, the tag."""
    sealed = bytearray(os.urandom(NONCE_BYTES))
    encryptor = Cipher(algorithms.AES(_key(secret, b"state")), modes.GCM(bytes(sealed))).encryptor()
    for piece in pieces:
        for first in range(0, len(piece), STEP_BYTES):
            sealed += encryptor.update(memoryview(piece)[first : first + STEP_BYTES])
    sealed += encryptor.finalize() + encryptor.tag
    return sealed


def unseal(secrets: Sequence[bytes], sealed: bytes) -> bytes:
    """With whichever of them fits."""
    for secret in secrets:
        try:
            return AESGCM(_key(secret, b"state")).decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], None)
        except InvalidTag:
            continue
    raise StateError(
        "the Learner's state was stored under another secret; put back learning.secret_key or the topic that held it, "
        "or delete the Learner's topics to start learning afresh"
    )
