"""Readers for parquet, and for Arrow: the streams that save_to_disk writes, and Feather files."""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from xsagpt.corpus.columns import choose_column


def text_column(schema: Any, name: str, wanted: str | None, guess: bool = False) -> str:
    import pyarrow as pa

    def holds_strings(kind: Any) -> bool:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return kind in (pa.string(), pa.large_string(), pa.string_view())

    columns = {field.name: holds_strings(field.type) for field in schema}
    return choose_column(name, columns, wanted, guess)


def parquet_groups(metadata: Any, column: str) -> list[int]:
    """The uncompressed bytes of a column in each row group."""
    leaf = [metadata.schema.column(i).path for i in range(metadata.num_columns)].index(column)
    groups = (metadata.row_group(i) for i in range(metadata.num_row_groups))
    return [group.column(leaf).total_uncompressed_size for group in groups]


def parquet_rows(
    raw: BinaryIO, metadata: Any = None, columns: list[str] | None = None, groups: Any = None
) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    # Buffered and in small batches, so that memory does not depend on the size of a row group.
    file = pq.ParquetFile(raw, metadata=metadata, buffer_size=2**23, pre_buffer=False)
    for batch in file.iter_batches(64, groups, columns, use_threads=False):
        yield from batch.to_pylist()


def open_arrow(path: str) -> tuple[Any, int, Callable[[int], Any]]:
    """(the schema, the number of parts, a reader of one part). A stream is mapped, and is one
    part. A Feather file is usually compressed, so each of its batches is a part."""
    import pyarrow as pa

    source = pa.memory_map(path)
    if source.read_at(min(6, source.size()), 0) == b"ARROW1":
        file = pa.ipc.open_file(source)
        return file.schema, file.num_record_batches, file.get_batch
    table = pa.ipc.open_stream(source).read_all()
    return table.schema, 1, lambda _: table


def all_rows(raw: BinaryIO, kind: str) -> Iterator[dict[str, Any]]:
    if kind == "parquet":
        yield from parquet_rows(raw)
        return
    _, count, read_part = open_arrow(raw.name)
    for part in map(read_part, range(count)):
        for start in range(0, len(part), 64):
            yield from part.slice(start, 64).to_pylist()


class ArrowRecords:
    """As `formats.Records`. Only the parts that are used are read."""

    def __init__(self, path: str, wanted: str | None) -> None:
        schema, self.count, self.read_part = open_arrow(path)
        self.column, self.part, self.row = text_column(schema, path, wanted), 0, 0

    def mark(self) -> list[Any]:
        return [self.row, self.part]

    def seek(self, mark: list[Any]) -> None:
        self.row, self.part = mark

    def __iter__(self) -> Iterator[str]:
        while self.part < self.count:
            for text in self.read_part(self.part)[self.column].slice(self.row):
                self.row += 1
                yield text.as_py() or ""
            self.part, self.row = self.part + 1, 0
