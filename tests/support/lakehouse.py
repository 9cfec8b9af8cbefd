"""Delta and Iceberg tables, written by their own libraries wherever those can."""

import json
import string
import struct
import uuid
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.typedef import Record
from pyroaring import BitMap64

from dien_batch.tables import open_table


def rows_in(path, *names):
    table = open_table(path, "events")
    rows = (table.select(names) if names else table).read()
    assert len(rows) == table.rows
    return rows.sort_by(rows.column_names[0]).to_pydict()


def commit(folder, *actions):
    version = DeltaTable(folder).version() + 1
    (folder / f"_delta_log/{version:020d}.json").write_text("\n".join(map(json.dumps, actions)))


def first_action(folder, kind):
    lines = (folder / f"_delta_log/{0:020d}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


def z85(data):
    alphabet = f"{string.digits}{string.ascii_letters}.-:+=^!/*?&<>()[]{{}}@%$#"
    words = struct.iter_unpack(">I", data + bytes(-len(data) % 4))
    return "".join(alphabet[word // 85**n % 85] for (word,) in words for n in range(4, -1, -1))


def add_deletion_vector(folder, rows, storage="p"):
    """To the table's one file, as Delta's protocol says. deltalake reads these, and writes none."""
    data = struct.pack("<I", 1681511377) + BitMap64(rows).serialize()
    name = uuid.UUID(int=2**127 + 12345)
    (file := folder / "ab" / f"deletion_vector_{name}.bin").parent.mkdir()
    file.write_bytes(struct.pack(">BI", 1, len(data)) + data + struct.pack(">I", zlib.crc32(data)))
    text = {"p": file.as_uri(), "u": f"ab{z85(name.bytes)}", "i": z85(data)}[storage]
    vector = {"storageType": storage, "pathOrInlineDv": text} | (
        {} if storage == "i" else {"offset": 1}
    )
    vector |= {"sizeInBytes": len(data), "cardinality": len(rows)}
    added = first_action(folder, "add")
    removed = {"path": added["path"], "dataChange": True, "deletionTimestamp": 1}
    commit(folder, {"remove": removed}, {"add": added | {"deletionVector": vector}})


def sqlite_catalog(folder):
    catalog = SqlCatalog("lake", uri=f"sqlite:///{folder}/catalog.db", warehouse=folder.as_uri())
    catalog.create_namespace("shop")
    return catalog


def add_delete_file(table, rows, content, file_format="PARQUET"):
    """For the table's one file, as Spark and Trino do. pyiceberg itself rewrites the file."""

    class DeleteManifest(manifest.ManifestWriterV2):
        def content(self):
            return manifest.ManifestContent.DELETES

    (task,), folder, snapshot = (
        table.scan().plan_files(),
        table.location(),
        table.current_snapshot(),
    )
    deletes = pa.table({"file_path": [task.file.file_path] * len(rows), "pos": rows})
    pq.write_table(deletes, f"{folder}/data/deletes.parquet")
    file = manifest.DataFile.from_args(
        content=manifest.DataFileContent[content],
        file_path=f"{folder}/data/deletes.parquet",
        file_format=manifest.FileFormat[file_format],
        partition=Record(),
        record_count=len(rows),
        file_size_in_bytes=1,
    )
    number, output = snapshot.snapshot_id, table.io.new_output(f"{folder}/metadata/deletes.avro")
    with DeleteManifest(table.spec(), table.schema(), output, number, "null") as writer:
        writer.add(manifest.ManifestEntry.from_args(snapshot_id=number, data_file=file))
    manifests = [*snapshot.manifests(table.io), writer.to_manifest_file()]
    table.io.delete(snapshot.manifest_list)
    output = table.io.new_output(snapshot.manifest_list)
    with manifest.write_manifest_list(2, output, number, None, 1, "null") as writer:
        writer.add_manifests(manifests)
