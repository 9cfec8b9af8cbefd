"""A bundle's ONNX files.

`model.onnx` has its large embedding tables as external data, which any runtime reads. Our engines
run parts of it that take those tables as inputs instead. That way all parts share one copy of the
tables on a GPU, and all processes of a machine share one copy in its memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dien_batch._mapping import view_npy
from dien_batch.tables import Arrays

if TYPE_CHECKING:
    from onnx.utils import Extractor

MODEL, WHOLE_PART, INTEREST_PART = "model.onnx", "part-whole.onnx", "part-interest.onnx"
TABLE_PREFIX = "embedding-"


@dataclass(frozen=True)
class Graph:
    """`model.onnx`, its tables and its parts, by the names of their files."""

    files: Mapping[str, bytes]

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Graph":
        starts = MODEL, WHOLE_PART, INTEREST_PART, TABLE_PREFIX
        return cls({name: data for name, data in files.items() if name.startswith(starts)})

    @property
    def model(self) -> bytes:
        return self.files[MODEL]

    @property
    def whole(self) -> bytes:
        """The part with every output. Without external data, that is `model.onnx` itself."""
        return self.files.get(WHOLE_PART, self.model)

    @property
    def interest(self) -> bytes | None:
        """The part for the output `interest` alone, since ONNX Runtime always runs every node."""
        return self.files.get(INTEREST_PART)

    @property
    def tables(self) -> Arrays:
        """The embedding tables by file name, which is also their name as an input of the parts."""
        return {
            name: view_npy(data)
            for name, data in self.files.items()
            if name.startswith(TABLE_PREFIX)
        }


def cut_part(extractor: "Extractor", known: list[str], outputs: Sequence[str]) -> bytes:
    """The subgraph that computes `outputs`. Its inputs are the `known` values that it needs."""
    nodes = extractor.extract_model(known, list(outputs)).graph.node
    used = {name for node in nodes for name in node.input}
    inputs = [name for name in known if name in used]
    return extractor.extract_model(inputs, list(outputs)).SerializeToString()
