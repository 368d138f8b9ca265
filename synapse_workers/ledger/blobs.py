"""Content-addressed storage, so that a large value is stored once per run however often it occurs.

The value is stored in the field "blob:DIGEST" of the run's hash. In JSON text it is replaced by a reference:
the digest between two U+0001 characters, which valid JSON never contains unescaped.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from synapse_workers.errors import UnknownRun
from synapse_workers.ledger.store import LedgerStore, compute_digest
from synapse_workers.payloads import decode_json, encode_json

_DELIMITER = "\x01"
_REFERENCE_PATTERN = re.compile(f"{_DELIMITER}([0-9a-f]+){_DELIMITER}")
_MIN_BLOB_LENGTH = 2000
# A container with more members is stored as one blob, since examining each would cost more than it saves.
_MAX_SPLIT_MEMBERS = 100


class BlobExtractor:
    """Replaces the large values in the JSON texts that one script stores with blob references.

    Args:
        stored_digests: The blobs that the run already has, which need not be sent again.

    Attributes:
        blobs: The new blobs that the script must store, by digest.
    """

    def __init__(self, stored_digests: Collection[str] = ()) -> None:
        self._stored_digests = stored_digests
        self.blobs: dict[str, str] = {}

    def extract_blobs(self, text: str) -> str:
        """Return the JSON `text` with its large members replaced by references, and add them to `blobs`.

        The outermost object is never replaced, because scripts prepend members to an event.
        """
        return text if len(text) < _MIN_BLOB_LENGTH else self._encode_container(decode_json(text))

    def _encode_container(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(self._encode_member, value))}]"
        members = (f"{encode_json(name)}:{self._encode_member(member)}" for name, member in value.items())
        return "{" + ",".join(members) + "}"

    def _encode_member(self, value: Any) -> str:
        is_splittable = isinstance(value, dict | list) and len(value) <= _MAX_SPLIT_MEMBERS
        text = encode_json(value)
        if is_splittable and len(text) >= _MIN_BLOB_LENGTH:
            text = self._encode_container(value)
        if len(text) < _MIN_BLOB_LENGTH:
            return text
        if (digest := compute_digest(text)) not in self._stored_digests:
            self.blobs[digest] = text
        return f"{_DELIMITER}{digest}{_DELIMITER}"


def inline_blobs(text: str, get_blob: Callable[[str], str]) -> str:
    """Return `text` with each blob reference recursively replaced by `get_blob(digest)`."""
    if _DELIMITER not in text:
        return text
    return _REFERENCE_PATTERN.sub(lambda match: inline_blobs(get_blob(match[1]), get_blob), text)


def read_blobs(
    store: LedgerStore, run_id: str, texts: Sequence[str], cached_blobs: Mapping[str, str]
) -> dict[str, str]:
    """Return `cached_blobs` plus every blob of run `run_id` that `texts` refer to, directly or indirectly.

    Raises:
        UnknownRun: A blob is missing, because the run has expired.
    """
    blobs = dict(cached_blobs)
    while digests := list(
        {digest for text in texts if _DELIMITER in text for digest in _REFERENCE_PATTERN.findall(text)}
        - blobs.keys()
    ):
        fields = [f"blob:{digest}" for digest in digests]
        texts = store.call_with_retry(lambda: store.redis.hmget(f"synapse:run:{run_id}", fields))  # noqa: B023
        if None in texts:
            raise UnknownRun.from_run_id(run_id)
        blobs.update(zip(digests, texts, strict=True))
    return blobs
