"""A file's labels: counting them, and telling a class from a typo."""

import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal, InvalidOperation

from ._rows import short, short_list
from ._unicode import normalize

_NO_LABEL = {"-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "null"}
_FEW = 10  # labels, which may each be on one row of a small sample


def _nfc(label: str) -> str:
    return normalize("NFC", label.strip())


def _number(label: str) -> Decimal | None:
    try:
        number = Decimal(label.replace(",", "."))
    except InvalidOperation:
        return None
    return number if number.is_finite() else None


def _appearance(label: str) -> Decimal | str:
    """Equal for labels that a reader would take as one: by value, or by visible characters."""
    if (number := _number(label)) is not None:
        return number
    seen = (c for c in normalize("NFKC", label) if unicodedata.category(c) != "Cf")
    return " ".join("".join(seen).split())


def _skip_advice(label: str) -> str:
    shown = shlex.quote(label) if len(label) <= 40 else "LABEL"
    return f"--skip-label {shown} leaves such rows out"


class Labels:
    """`known` are those of the training data, if this file is not it."""

    def __init__(self, known: Sequence[str] | None = None, skip: Sequence[str] = ()) -> None:
        self.counts: Counter[str] = Counter()
        self.skipped = dict.fromkeys(map(_nfc, skip), 0)
        self._known = known
        self._lines: dict[str, int] = {}  # where each spelling first stands
        self._classes = {_nfc(label): label for label in known or ()}
        self._caseless: dict[str, str] = {}

    def add(self, cell: str, line: int) -> str | None:
        """The row's class, or None if the row is left out."""
        label, composed = cell.strip(), _nfc(cell)
        if composed in self.skipped:
            self.skipped[composed] += 1
            return None
        if not label:
            raise ValueError(f"the label is empty; {_skip_advice(label)}")
        self._lines.setdefault(label, line)
        if self._known is None:
            # Two Unicode forms of a word look alike, so nobody could fix them by eye.
            label = self._classes.setdefault(composed, label)
            other = self._caseless.setdefault(composed.casefold().removesuffix(".0"), label)
            if other != label:
                first = self._lines[other]
                raise ValueError(
                    f"the label {short(label)} is {short(other)} on line {first}; spell them alike"
                )
        elif composed not in self._classes:
            expected = short_list(self._known)
            similar = [known for known in self._known if _appearance(known) == _appearance(label)]
            advice = f"spell it {short(similar[0])}" if similar else _skip_advice(label)
            raise ValueError(
                f"the label {short(label)} is none of those trained on: {expected}; {advice}"
            )
        elif label not in self._known:
            label = self._classes[composed]
        self.counts[label] += 1
        return label

    def are_mostly_unique(self) -> bool:
        """As in a column of texts or ids."""
        alone = list(self.counts.values()).count(1)
        return self._known is None and alone > _FEW and alone >= self.counts.total() / 2

    def suspects(self) -> Iterator[tuple[int, str]]:
        """Lines of the training data, each with what is odd about its label."""
        if self._known is not None or not self.counts:
            return
        most_repeat = list(self.counts.values()).count(1) < self.counts.total() / 2
        if self.are_mostly_unique():
            label, line = next(iter(self._lines.items()))
            yield line, f"like {short(label)}, most labels are on one row; check --label-column"
        looks: dict[Decimal | str, str] = {}
        for label, line in self._lines.items():
            shown, same = f"the label {short(label)}", looks.setdefault(_appearance(label), label)
            if label not in self.counts:
                first = self._lines[self._classes[_nfc(label)]]
                yield line, f"{shown} has another Unicode form on line {first}; they count as one"
            elif same != label:
                where = f"{short(same)} on line {self._lines[same]}"
                alike = "look alike" if _number(label) is None else "are one number"
                yield line, f"{shown} and {where} {alike}, but are two classes"
            elif label.casefold() in _NO_LABEL and not (label == "-" and "+" in self.counts):
                yield line, f"{shown} often stands for no label; {_skip_advice(label)}"
            elif self.counts[label] == 1 and most_repeat:
                yield line, f"{shown} is on this row alone; {_skip_advice(label)}"
