"""Maps canonical ids to indices and back."""

import io
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dien_batch.tables.columns._ids import ID_TYPE, Hashes, hash_ids, readable, restore_ids

UNKNOWN = 0
Indices = NDArray[np.int64]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
_SMALL = 1000  # Arrow's hash table of so many ids costs next to nothing


class Vocabulary:
    """Numbers canonical ids from 1. Every other id, and null, is `UNKNOWN`."""

    def __init__(self, ids: pa.Array) -> None:
        self.ids = ids
        self._restored: dict[pa.DataType, pa.Array] = {}

    @classmethod
    def of(cls, *ids: pa.Array | pa.ChunkedArray) -> "Vocabulary":
        """The distinct ids, sorted so that indices do not depend on the order of rows."""
        # Given a chunked array as a chunk, Arrow would silently copy it value by value in Python.
        chunks = [chunk for part in ids for chunk in getattr(part, "chunks", [part])]
        return cls(pa.chunked_array(chunks, ID_TYPE).unique().drop_null().sort())

    @classmethod
    def encoding(cls, ids: pa.Array | pa.ChunkedArray) -> tuple["Vocabulary", Indices]:
        """`of(ids)` and the index of each id in it, in one pass over the ids."""
        flat = ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids
        encoded = flat.dictionary_encode()
        order = pc.sort_indices(encoded.dictionary).to_numpy()
        indices = np.full(len(order) + 1, UNKNOWN)  # the last is for nulls
        indices[order] = np.arange(1, len(order) + 1)
        codes = encoded.indices.fill_null(-1).to_numpy()
        return cls(encoded.dictionary.take(order)), indices[codes]

    @property
    def size(self) -> int:
        """The number of indices, the unknown one included."""
        return len(self.ids) + 1

    def encode(self, ids: pa.Array) -> Indices:
        # Arrow builds a hash table of the vocabulary at each call. To look up few ids in a large
        # vocabulary, it is faster to search sorted hashes that are kept between calls.
        if len(self.ids) <= max(len(ids), _SMALL) or self._by_hash is None:
            return pc.index_in(ids, self.ids).fill_null(-1).to_numpy().astype(np.int64) + 1
        (hashes, places), wanted = self._by_hash, hash_ids(ids)
        order, found = np.argsort(wanted), np.empty(len(ids), np.int64)
        found[order] = places.take(np.searchsorted(hashes, wanted[order]), mode="clip")
        is_same = pc.equal(self.ids.take(found), ids).fill_null(False)
        return (found + 1) * is_same.to_numpy(zero_copy_only=False)

    @cached_property
    def _by_hash(self) -> tuple[Hashes, Indices] | None:
        """The ids' sorted hashes, and each one's place in `ids`. None if two hashes collide."""
        hashes = hash_ids(self.ids)
        places = np.argsort(hashes)
        return (hashes[places], places) if np.diff(hashes[places]).all() else None

    def decode(self, indices: Indices) -> pa.Array:
        return self.ids.take(pa.array(indices - 1, mask=indices == UNKNOWN))

    def extended(self, ids: pa.Array) -> tuple["Vocabulary", Indices]:
        """This vocabulary with any new `ids` after its own, and the index of each of `ids`."""
        indices = self.encode(ids)
        is_new = indices == UNKNOWN
        if not is_new.any():
            return self, indices
        added, added_indices = Vocabulary.encoding(ids.filter(is_new))
        indices[is_new] = (added_indices + self.size - 1) * (added_indices != UNKNOWN)
        return _ExtendedVocabulary(self, added), indices

    def translation_to(self, other: "Vocabulary") -> Indices:
        """[size]: for each index here, the index of the same id in `other`."""
        return np.append(UNKNOWN, other.encode(self.ids))

    def text_order(self, indices: Indices) -> Indices:
        """For each index, the rank of its id in the order of their texts."""
        if self.size > 4 * len(indices):  # sorting a few indices beats counting all of them
            used, places = np.unique(indices, return_inverse=True)
            return pc.rank(self.decode(used)).to_numpy().astype(np.int64)[places]
        used = np.flatnonzero(np.bincount(indices))
        ranks = np.zeros(self.size, np.int64)
        ranks[used] = pc.rank(self.decode(used)).to_numpy()
        return ranks[indices]

    def restored(self, dtype: pa.DataType) -> pa.Array:
        """All the ids, as `restore_ids` gives them. A catalog is converted only once."""
        if dtype not in self._restored:
            self._restored[dtype] = restore_ids(self.ids, dtype)
        return self._restored[dtype]

    def to_parquet(self) -> bytes:
        return parquet_bytes(pa.table({"index": np.arange(1, self.size), "id": readable(self.ids)}))

    @classmethod
    def from_parquet(cls, data: bytes) -> "Vocabulary":
        table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        return cls(table["id"].cast(ID_TYPE).combine_chunks())


class _ExtendedVocabulary(Vocabulary):
    """A vocabulary and some ids after it. A large catalog is neither copied nor indexed again."""

    def __init__(self, base: Vocabulary, added: Vocabulary) -> None:
        if isinstance(base, _ExtendedVocabulary):
            added = Vocabulary(pa.concat_arrays([base._added.ids, added.ids]))
            base = base._base
        self._base: Vocabulary = base
        self._added: Vocabulary = added
        self._restored = {}

    @cached_property
    def ids(self) -> pa.Array:
        return pa.concat_arrays([self._base.ids, self._added.ids])

    @property
    def size(self) -> int:
        return self._base.size + len(self._added.ids)

    def encode(self, ids: pa.Array) -> Indices:
        indices = self._base.encode(ids)
        is_other = indices == UNKNOWN
        added = self._added.encode(ids.filter(is_other))
        indices[is_other] = (added + len(self._base.ids)) * (added != UNKNOWN)
        return indices

    def decode(self, indices: Indices) -> pa.Array:
        is_added = indices >= self._base.size
        added = self._added.decode((indices - len(self._base.ids)) * is_added)
        return pc.coalesce(self._base.decode(indices * ~is_added), added)


def parquet_bytes(table: pa.Table, compression: str = "zstd") -> bytes:
    pq.write_table(table, stream := io.BytesIO(), compression=compression)
    return stream.getvalue()
