"""The rows that a Delta deletion vector removes from a file, as the protocol encodes them.

`deltalake` has a reader for these, but it refuses tables that also have type widening.
"""

import base64
import string
import uuid
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dien_batch._errors import DienError
from dien_batch._storage import Location

_MAGIC = (1681511377).to_bytes(4, "little")
_UUID_CHARACTERS = 20
# Z85 is Python's base 85 in another alphabet.
_FROM_Z85 = str.maketrans(
    f"{string.digits}{string.ascii_letters}.-:+=^!/*?&<>()[]{{}}@%$#",
    f"{string.digits}{string.ascii_letters.swapcase()}!#$%&()*+-;<=>?@^_`{{|}}~",
)


def deleted_rows(
    vector: Mapping[str, Any], root: Location, locate: Callable[[str], Location]
) -> np.ndarray:
    """From a file's `deletionVector` in the log. `locate` reads a path of the log."""
    from pyroaring import BitMap64

    kind, text, size = vector["storageType"], vector["pathOrInlineDv"], vector["sizeInBytes"]
    if kind == "i":
        data, is_whole = _from_z85(text)[:size], True
    else:
        file = locate(text) if kind == "p" else _relative_file(root, text)
        with file.filesystem.open_input_file(file.path) as stream:
            stored = stream.read_at(size + 8, vector["offset"] or 1)  # a size, the data and a CRC
        data = stored[4:-4]
        is_whole = zlib.crc32(data).to_bytes(4, "big") == stored[-4:]
    if is_whole and data.startswith(_MAGIC):
        rows = np.array(BitMap64.deserialize(data[len(_MAGIC) :]).to_array(), np.int64)
        if len(rows) == vector["cardinality"]:
            return rows
    raise DienError(
        f"A deletion vector of the Delta table {root} is damaged, or in an unknown format. "
        "Restore it, or give a copy of the table."
    )


def _relative_file(root: Location, text: str) -> Location:
    prefix, name = text[:-_UUID_CHARACTERS], uuid.UUID(bytes=_from_z85(text[-_UUID_CHARACTERS:]))
    return root / prefix / f"deletion_vector_{name}.bin"


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_FROM_Z85))
