"""A file's examples, checked and then kept on disk, so that memory does not grow with them."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ._batches import Text, sides
from ._datasets import Columns, examples
from ._labels import Labels
from ._tables import Table

_CHUNK_ROWS, _CHUNK_CHARACTERS = 8192, 4_000_000


class Spool:
    def __init__(self, file: IO[bytes], rows: int) -> None:
        self._file, self.rows = file, rows

    def chunks(self, most: int = _CHUNK_ROWS) -> Iterator[tuple[list[Text], list[str]]]:
        """Texts and labels in the file's order, up to `most` at a time."""
        self._file.seek(0)
        left = self.rows
        while left:
            texts: list[Text] = []
            labels, characters = [], 0
            while len(texts) < min(most, _CHUNK_ROWS, left) and characters < _CHUNK_CHARACTERS:
                text, label = pickle.load(self._file)
                texts.append(text)
                labels.append(label)
                characters += sum(map(len, sides(text)))
            left -= len(texts)
            yield texts, labels


@contextmanager
def spooled(table: Table, columns: Columns, labels: Labels) -> Iterator[Spool]:
    """Reads the file to its end first, so that a bad row stops a command before any work."""
    with tempfile.TemporaryFile() as file:
        rows = 0
        for example in examples(table, columns, labels):
            try:
                pickle.dump(example, file)
            except OSError as error:
                file.raw.close()  # or closing would fail again, on what is still buffered
                raise ValueError(
                    f"cannot keep the rows in {tempfile.gettempdir()}: {error.strerror}; "
                    "TMPDIR chooses another folder"
                ) from None
            rows += 1
        yield Spool(file, rows)
