"""Readers for parquet, and for the Arrow files that `datasets` writes with save_to_disk."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from xsagpt.corpus.columns import choose_column


def text_column(schema: Any, name: str, wanted: str | None) -> str:
    import pyarrow as pa

    def holds_strings(kind: Any) -> bool:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return kind in (pa.string(), pa.large_string(), pa.string_view())

    return choose_column(name, {field.name: holds_strings(field.type) for field in schema}, wanted)


def parquet_groups(metadata: Any, name: str, wanted: str | None) -> tuple[str, list[int]]:
    """The text column of a parquet file, and its uncompressed bytes in each row group."""
    column = text_column(metadata.schema.to_arrow_schema(), name, wanted)
    leaf = [metadata.schema.column(i).path for i in range(metadata.num_columns)].index(column)
    groups = (metadata.row_group(i) for i in range(metadata.num_row_groups))
    return column, [group.column(leaf).total_uncompressed_size for group in groups]


def parquet_rows(
    raw: BinaryIO, metadata: Any, columns: list[str] | None, groups: range
) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    # Buffered and in small batches, so that memory does not depend on the size of a row group.
    file = pq.ParquetFile(raw, metadata=metadata, buffer_size=2**23, pre_buffer=False)
    for batch in file.iter_batches(64, list(groups), columns, use_threads=False):
        yield from batch.to_pylist()


class ArrowRecords:
    """As `formats.Records`. The file is mapped, so only the rows that are used are read."""

    def __init__(self, path: str, wanted: str | None) -> None:
        import pyarrow as pa

        self.table = pa.ipc.open_stream(pa.memory_map(path)).read_all()
        self.column, self.row = text_column(self.table.schema, path, wanted), 0

    def mark(self) -> list[Any]:
        return [self.row]

    def seek(self, mark: list[Any]) -> None:
        (self.row,) = mark

    def __iter__(self) -> Iterator[str]:
        for text in self.table[self.column].slice(self.row):
            self.row += 1
            yield text.as_py() or ""
