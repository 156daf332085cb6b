"""Sources that are Python objects, recognised by what they can do and not by their class."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fl_naf.data.formats.fields import as_text, choose, missing_field
from fl_naf.data.formats.nested import nested_rows, transposed
from fl_naf.data.formats.rows import RowReader
from fl_naf.data.records import Note, Options, Reading
from fl_naf.errors import InputError
from fl_naf.progress import task


def read_object(source: Any, options: Options) -> Reading:
    """Read pairs, rows, a mapping by unit, a table, a Hugging Face data set or a partitioner."""
    if isinstance(source, Mapping):
        source = transposed(source, options) or source
    items = _partitions(source, options) if hasattr(source, "load_partition") else _items(source)
    with task("Reading records") as progress:
        for item in RowReader(options).read(nested_rows(enumerate(items, 1), options, "record")):
            progress.advance()
            yield item


def _items(source: Any) -> Iterator[Any]:
    if isinstance(source, Mapping):
        for key, value in source.items():
            if hasattr(value, "column_names"):
                yield from _items(value)
            else:
                texts = value if isinstance(value, list | tuple) else [value]
                yield from ((key, text) for text in texts)
    elif hasattr(source, "itertuples"):
        for row in source.astype(object).where(source.notna(), None).itertuples(index=False):
            yield dict(zip(source.columns, row, strict=True))
    elif hasattr(source, "to_batches"):
        for batch in source.to_batches(1024):
            yield from batch.to_pylist()
    elif isinstance(source, Iterable) or hasattr(source, "__getitem__"):
        yield from source
    else:
        raise InputError("A source is a path, a name, or an iterable of (unit, text) pairs.")


def _partitions(partitioner: Any, options: Options) -> Iterator[Any]:
    """A partition is a unit only if the rows name no author: a random one scatters authors."""
    by_partition, natural_ids = False, None
    for index in range(partitioner.num_partitions):
        partition = partitioner.load_partition(index)
        natural_ids = getattr(partitioner, "partition_id_to_natural_id", None)
        for row in _items(partition):
            if not isinstance(row, Mapping):
                raise InputError("A partition must hold rows with named fields.")
            choice = choose(tuple(row), options._replace(unit_field=None))
            by_field = bool(options.unit_field or (choice.unit and not natural_ids))
            if by_field and options.unit_field != "partition":
                yield row
            elif choice.texts:
                by_partition = True
                text = "\n\n".join(as_text(choice.value(row, key)) for key in choice.texts)
                yield natural_ids[index] if natural_ids else index, text
            else:
                raise missing_field(row, options, has_unit=True)
    yield Note("unit_field", "partition", by_partition)
    scattered = "An author whose text is in several is several units, and is not protected."
    yield Note(
        "warning", f"Each partition is one unit. {scattered}", by_partition > bool(natural_ids)
    )
