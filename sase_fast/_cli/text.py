"""The commands of the text models. They import that extra only when they run."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from .._files import replacing
from .common import err, out, parse_device
from .outputs import require_disk, require_outputs

if TYPE_CHECKING:
    from ..text import TextModel
    from ..text._labels import Labels
    from ..text._spool import Spool

_KINDS = "CSV, TSV, JSON Lines or text."
Folder = Annotated[Path, Argument(metavar="DIR", help="A folder written by train.")]
File = Annotated[Path, Argument(help=_KINDS)]
TextColumn = Annotated[str | None, Option(help="The column of texts, if not text.")]
PairColumn = Annotated[str | None, Option(help="The column with each pair's second text.")]
LabelColumn = Annotated[str | None, Option(help="The column of labels, if not label.")]
SkipLabel = Annotated[list[str] | None, Option(help="Leave out rows with this label. May repeat.")]
NoQuotes = Annotated[bool, Option("--no-quotes", help='Read " as an ordinary character.')]
Encoding = Annotated[str, Option(help="Of the texts' files, such as cp1252 or utf-16.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]

_MAX_LABELS = 30  # that are printed
_CHUNK_BYTES = 2**25  # of embeddings


def _setting(text: str) -> Any:
    return Option(help=text, rich_help_panel="Changes to the preset")


def _show_counts(file: Path, labels: "Labels") -> None:
    counts = labels.counts
    err.print(f"{file}: {counts.total():,} rows, {len(counts):,} labels")
    for label, count in counts.most_common(_MAX_LABELS):
        err.print(f"  {label!r:.60}: {count:,}")
    if len(counts) > _MAX_LABELS:
        err.print(f"  and {len(counts) - _MAX_LABELS:,} more")


def train(
    file: Annotated[Path, Argument(metavar="TRAIN", help=_KINDS)],
    folder: Annotated[Path, Option("--out", help="The folder to save the model in.")],
    dev: Annotated[Path | None, Option(help="Keep the epoch that is best on this file.")] = None,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    label_column: LabelColumn = None,
    skip_label: SkipLabel = None,
    no_quotes: NoQuotes = False,
    encoding: Encoding = "utf-8",
    preset: Annotated[
        str | None, Option(help="small (pairs, for pairs), or the paper's age, yelp or snli.")
    ] = None,
    vectors: Annotated[Path | None, Option(help="Word vectors, as GloVe or word2vec text.")] = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1)] = 0,
    device: Device = "cpu",
    backend: Annotated[str, Option(help="auto, cpp, triton or reference.")] = "auto",
    epochs: Annotated[int | None, _setting("Passes over the data.")] = None,
    batch_size: Annotated[int | None, _setting("Texts per step.")] = None,
    learning_rate: Annotated[float | None, _setting("The optimiser's step size.")] = None,
    dropout: Annotated[float | None, _setting("On embeddings and in the head.")] = None,
    penalty: Annotated[float | None, _setting("The penalty's coefficient.")] = None,
    hops: Annotated[int | None, _setting("r.")] = None,
    attention_dim: Annotated[int | None, _setting("da.")] = None,
    lstm_units: Annotated[int | None, _setting("u, each way.")] = None,
    head: Annotated[str | None, _setting("dense or pruned.")] = None,
    pooling: Annotated[str | None, _setting("attention or max.")] = None,
) -> None:
    """Train a classifier of texts or of pairs."""
    given = dict(locals())
    from .. import text
    from ..text import _datasets
    from ..text._checkpoints import Checkpoints
    from ..text._labels import Labels
    from ..text._tables import Table

    preset = preset or ("pairs" if pair_column else "small")
    if preset not in text.PRESETS:
        raise ValueError(f"--preset is {preset!r}, expected one of: {', '.join(text.PRESETS)}")
    base = text.PRESETS[preset]
    settings = replace(base, **{k: given[k] for k in vars(base) if given.get(k) is not None})
    place, checkpoints = parse_device(device), Checkpoints(folder)
    names = {"text": text_column or "text", "pair": pair_column, "label": label_column or "label"}
    columns = {role: [name] for role, name in names.items() if name}

    def read(path: Path, known: list[str] | None = None) -> tuple[list[Any], list[str]]:
        found = Labels(known, skip_label or ())
        rows = _datasets.read(Table(path, not no_quotes, encoding), columns, found)
        _show_counts(path, found)
        return rows

    def keep(model: "TextModel") -> None:
        model._columns = {role: column[0] for role, column in columns.items()}
        before = checkpoints.place
        checkpoints.save_best(model)
        if checkpoints.place != before:
            err.print(f"the best model so far is kept in {checkpoints.place}")

    texts, labels = read(file)
    held_out = read(dev, sorted(set(labels))) if dev else None
    if not dev:
        err.print("no --dev, so the last epoch is kept")
    try:
        model = text.train(
            texts,
            labels,
            settings,
            dev=held_out,
            vectors=vectors,
            seed=seed,
            device=place,
            backend=backend,
            on_best=keep,
        )
        checkpoints.finish(model)
    except BaseException:
        if checkpoints.place:
            checkpoints.save_again()
            err.print(f"training did not finish; its best model is in {checkpoints.place}")
        raise
    err.print(f"saved {folder}")


@contextmanager
def _opened(
    folder: Path,
    file: Path,
    no_quotes: bool,
    encoding: str,
    device: str,
    skip: Sequence[str] = (),
    **flags: str | None,
) -> Iterator[tuple["TextModel", "Spool"]]:
    """Without a flag, a column has the name that it had in training, or else its usual one."""
    from ..text import TextModel
    from ..text._labels import Labels
    from ..text._spool import spooled
    from ..text._tables import Table

    model = TextModel.load(folder)
    model.network.to(parse_device(device))
    if not model._pairs:
        if flags["pair"]:
            raise ValueError(f"got --pair-column, though {folder} was trained on single texts")
        del flags["pair"]
    columns = {
        role: [flag] if flag else [model._columns.get(role, role), role]
        for role, flag in flags.items()
    }
    table = Table(file, not no_quotes, encoding, named=any(flags.values()))
    with spooled(table, columns, Labels(model.labels, skip)) as spool:
        yield model, spool


def evaluate(
    folder: Folder,
    file: File,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    label_column: LabelColumn = None,
    skip_label: SkipLabel = None,
    no_quotes: NoQuotes = False,
    encoding: Encoding = "utf-8",
    device: Device = "cpu",
) -> None:
    """Measure a model's accuracy on a labelled file, and how much its hops overlap."""
    from ..text._metrics import Metrics

    flags = {"text": text_column, "pair": pair_column, "label": label_column}
    reading = _opened(folder, file, no_quotes, encoding, device, skip_label or (), **flags)
    with reading as (model, spool):
        metrics, ids = Metrics(model), {label: i for i, label in enumerate(model.labels)}
        for texts, labels in spool.chunks():
            metrics.add(model._encode(texts), [ids[label] for label in labels])
    by_label = {
        label: {"rows": metrics.rows[i], "correct": metrics.correct[i]}
        for label, i in sorted(ids.items())
        if metrics.rows[i]
    }
    if as_json:
        result = {"accuracy": metrics.accuracy, "rows": spool.rows, "labels": by_label}
        print(json.dumps(result | {"overlap": metrics.overlap}))
        return
    out.print(f"accuracy {metrics.accuracy:.1%} on {spool.rows:,} rows")
    for label, counts in by_label.items():
        out.print(f"  {label!r}: {counts['correct']:,} of {counts['rows']:,}")
    if metrics.overlap is not None:
        out.print(
            f"hop overlap {metrics.overlap:.2f}, where 0 is no word shared and 1 is all alike"
        )


def predict(
    folder: Folder,
    file: File,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    no_quotes: NoQuotes = False,
    encoding: Encoding = "utf-8",
    device: Device = "cpu",
) -> None:
    """Print a line of JSON for each text, in the file's order."""
    flags = {"text": text_column, "pair": pair_column}
    with _opened(folder, file, no_quotes, encoding, device, (), **flags) as (model, spool):
        for texts, _ in spool.chunks():
            for text, row in zip(texts, model.probabilities(texts), strict=True):
                chances = {k: round(p, 6) for k, p in zip(model.labels, row.tolist(), strict=True)}
                record = {"label": model.labels[row.argmax()], "probabilities": chances}
                record |= {"text": text[0], "pair": text[1]} if model._pairs else {"text": text}
                sys.stdout.write(json.dumps(record) + "\n")


def embed(
    folder: Folder,
    file: File,
    target: Annotated[Path, Option("--out", help="The .npy file to write.")],
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    no_quotes: NoQuotes = False,
    encoding: Encoding = "utf-8",
    device: Device = "cpu",
) -> None:
    """Write each text's embedding matrix, in the file's order."""
    from numpy.lib.format import write_array_header_1_0

    require_outputs(target, reading=[file])
    flags = {"text": text_column, "pair": pair_column}
    with _opened(folder, file, no_quotes, encoding, device, (), **flags) as (model, spool):
        nothing = model.embed([]).numpy()
        shape, row_bytes = (spool.rows, *nothing.shape[1:]), 4 * math.prod(nothing.shape[1:])
        require_disk(target, spool.rows * row_bytes)
        with replacing(target) as output:
            header = {"descr": nothing.dtype.str, "fortran_order": False, "shape": shape}
            write_array_header_1_0(output, header)
            for texts, _ in spool.chunks(1 + _CHUNK_BYTES // row_bytes):
                output.write(model.embed(texts).numpy().tobytes())
    err.print(f"wrote {target}: float32 {list(shape)}")


def heatmap(
    folder: Folder,
    file: File,
    target: Annotated[Path, Option("--out", help="The .html file to write.")],
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    no_quotes: NoQuotes = False,
    encoding: Encoding = "utf-8",
    device: Device = "cpu",
) -> None:
    """Write a page with each text coloured by attention, beside its prediction."""
    from ..text._heatmap import require_fit

    require_outputs(target, reading=[file])
    flags = {"text": text_column, "pair": pair_column}
    with _opened(folder, file, no_quotes, encoding, device, (), **flags) as (model, spool):
        require_fit(spool.rows, tokens=0)  # before they are all in memory
        texts = [text for chunk, _ in spool.chunks() for text in chunk]
    page = str(model.heatmap(texts)).encode()
    with replacing(target) as output:
        output.write(page)
    err.print(f"wrote {target}: {len(texts):,} texts")
