"""A file's records, checked and then kept on disk, so that memory does not grow with them."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from ._batches import Text, sides
from ._datasets import Record

_CHUNK_ROWS, _CHUNK_CHARACTERS = 8192, 4_000_000


class Chunk(NamedTuple):
    """Some records' fields."""

    texts: list[Text]
    labels: list[str]
    kept: list[list[str]]


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._chunks, self.rows = file, 0, 0

    def _add(self, records: list[Record]) -> None:
        try:
            pickle.dump(Chunk(*map(list, zip(*records, strict=True))), self._file)
            self._file.flush()
        except OSError as error:
            self._file.raw.close()  # type: ignore[attr-defined]  # or closing would fail again
            raise ValueError(
                f"cannot keep the rows in {tempfile.gettempdir()}: {error.strerror}; "
                "TMPDIR chooses another folder"
            ) from None
        self._chunks, self.rows = self._chunks + 1, self.rows + len(records)

    def chunks(self) -> Iterator[Chunk]:
        """In the file's order."""
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._chunks))


@contextmanager
def spooled(records: Iterable[Record]) -> Iterator[Spool]:
    """Reads the file to its end first, so that a bad row stops a command before any work."""
    with tempfile.TemporaryFile() as file:
        spool, held, characters = Spool(file), [], 0
        for record in records:
            held.append(record)
            characters += sum(map(len, sides(record.text)))
            if len(held) == _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
                spool._add(held)
                held, characters = [], 0
        if held:
            spool._add(held)
        yield spool
