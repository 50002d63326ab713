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
    from ..text._rows import Columns, Table
    from ..text._spool import Spool


def _reading(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Reading the file")


_KINDS = "CSV, TSV, JSON Lines, text or fastText's form. - is standard input."
Folder = Annotated[Path, Argument(metavar="DIR", help="A folder written by train.")]
File = Annotated[Path, Argument(help=_KINDS)]
TextColumn = Annotated[str | None, _reading("The column of texts, if not text.")]
PairColumn = Annotated[str | None, _reading("The column with each pair's second text.")]
LabelColumn = Annotated[str | None, _reading("The column of labels, if not label.")]
NoHeader = Annotated[
    bool, _reading("Line 1 is a row, and columns go by number from 1.", "--no-header")
]
SkipLabel = Annotated[list[str] | None, _reading("Leave out rows with this label. May repeat.")]
SkipBadRows = Annotated[
    bool, _reading("Leave out rows that cannot be read, and count them.", "--skip-bad-rows")
]
NoQuotes = Annotated[bool, _reading('Read " as an ordinary character.', "--no-quotes")]
Encoding = Annotated[str, _reading("Of the texts' files, such as cp1252 or utf-16.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Options = dict[str, Any]  # a command's arguments, by name

_MAX_LABELS = 30  # that are printed
_CHUNK_BYTES = 2**25  # of embeddings


def _setting(text: str) -> Any:
    return Option(help=text, rich_help_panel="Changes to the preset")


def _table(path: Path, given: Options) -> "Table":
    from ..text._rows import Table

    quotes, header = not given["no_quotes"], not given["no_header"]
    return Table(path, quotes, given["encoding"], header, given["skip_bad_rows"])


def _columns(given: Options, roles: Sequence[str], trained: dict[str, str]) -> "Columns":
    """Without a flag, a column has the name that it had in training, or else its usual one."""
    from ..text._rows import KEEP

    columns = {}
    for role in roles:
        usual = [] if given["no_header"] else [trained.get(role, role), role]
        columns[role] = [flag] if (flag := given[f"{role}_column"]) else usual
    return columns | {KEEP + name: [name] for name in given.get("keep_column") or ()}


def _show_counts(file: "Table", labels: "Labels") -> None:
    from ..text._rows import short

    counts = labels.counts
    err.print(f"{file}: {counts.total():,} rows, {len(counts):,} labels")
    for label, count in counts.most_common(_MAX_LABELS):
        err.print(f"  {short(label)}: {count:,}")
    if len(counts) > _MAX_LABELS:
        err.print(f"  and {len(counts) - _MAX_LABELS:,} more")


def train(
    file: Annotated[Path, Argument(metavar="TRAIN", help=_KINDS)],
    folder: Annotated[Path, Option("--out", help="The folder to save the model in.")],
    dev: Annotated[Path | None, Option(help="Keep the epoch that is best on this file.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with an interrupted run of the same command.")
    ] = False,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    label_column: LabelColumn = None,
    skip_label: SkipLabel = None,
    no_header: NoHeader = False,
    skip_bad_rows: SkipBadRows = False,
    no_quotes: NoQuotes = False,
    encoding: Encoding = "utf-8",
    preset: Annotated[
        str | None, Option(help="small (pairs, for pairs), or the paper's age, yelp or snli.")
    ] = None,
    vectors: Annotated[Path | None, Option(help="Word vectors, of GloVe or word2vec.")] = None,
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
    from ..text import _datasets, _headerless
    from ..text._checkpoints import Checkpoints
    from ..text._labels import Labels
    from ..text._training import Training

    preset = preset or ("pairs" if pair_column else "small")
    if preset not in text.PRESETS:
        raise ValueError(f"--preset is {preset!r}, expected one of: {', '.join(text.PRESETS)}")
    base = text.PRESETS[preset]
    settings = replace(base, **{k: given[k] for k in vars(base) if given.get(k) is not None})
    place, checkpoints = parse_device(device), Checkpoints(folder, resume)
    columns = _columns(given, ["text", "pair", "label"] if pair_column else ["text", "label"], {})
    if no_header:
        remembered = {f"{role} number": at for role, at in _headerless.numbers(columns).items()}
    else:
        remembered = {role: names[0] for role, names in columns.items()}

    def read(path: Path, known: list[str] | None = None) -> tuple[list[Any], list[str]]:
        table, found = _table(path, given), Labels(known, skip_label or ())
        rows = _datasets.read(table, columns, found)
        _show_counts(table, found)
        return rows

    texts, labels = read(file)
    held_out = read(dev, sorted(set(labels))) if dev else None
    if not dev:
        err.print("no --dev, so the last epoch is kept")
    training = Training(texts, labels, settings, held_out, vectors, seed, place, backend)
    training.model._columns = remembered

    def keep(is_best: bool) -> None:
        before = checkpoints.place
        checkpoints.save(training, is_best)
        if checkpoints.place != before:
            err.print(f"the best model so far is kept in {checkpoints.place}")

    with checkpoints:
        if resume:
            checkpoints.restore(training)
            err.print(f"going on after epoch {training.epoch}, from {checkpoints.own}")
        elif others := checkpoints.with_a_state():
            err.print(f"starting anew; --resume would go on with the run in {others[-1]}")
        try:
            checkpoints.finish(training.run(progress=True, after_epoch=keep))
        except BaseException as error:
            if checkpoints.place:
                err.print(f"training did not finish; its best model is in {checkpoints.place}")
            if checkpoints.resumable and not isinstance(error, ValueError):  # as divergence is
                err.print("the same command with --resume goes on from its last finished epoch")
            raise
    err.print(f"saved {folder}")


@contextmanager
def _opened(given: Options) -> Iterator[tuple["TextModel", "Spool"]]:
    """A command's model, and its file's rows."""
    from ..text import TextModel, _datasets
    from ..text._labels import Labels
    from ..text._spool import spooled

    model = TextModel.load(given["folder"])
    model.network.to(parse_device(given["device"]))
    if given["pair_column"] and not model._pairs:
        raise ValueError(f"got --pair-column, though {given['folder']} was trained on single texts")
    roles = ["text"] + ["pair"] * model._pairs + ["label"] * ("label_column" in given)
    trained = model._columns
    table = _table(given["file"], given)._replace(
        named=any(given[f"{role}_column"] for role in roles),
        labels=model.labels,
        numbers={name.split()[0]: at for name, at in trained.items() if name.endswith(" number")},
    )
    labels = Labels(model.labels, given.get("skip_label") or ())
    with spooled(_datasets.records(table, _columns(given, roles, trained), labels)) as spool:
        yield model, spool


def evaluate(
    folder: Folder,
    file: File,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    label_column: LabelColumn = None,
    skip_label: SkipLabel = None,
    no_header: NoHeader = False,
    skip_bad_rows: SkipBadRows = False,
    no_quotes: NoQuotes = False,
    encoding: Encoding = "utf-8",
    device: Device = "cpu",
) -> None:
    """Measure a model's accuracy on a labelled file, and how much its hops overlap."""
    given = dict(locals())
    from ..text._metrics import Metrics

    with _opened(given) as (model, spool):
        metrics, ids = Metrics(model), {label: i for i, label in enumerate(model.labels)}
        for texts, labels, _ in spool.chunks():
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
    keep_column: Annotated[
        list[str] | None, Option(help="Copy this column into each line, as an id. May repeat.")
    ] = None,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    no_header: NoHeader = False,
    skip_bad_rows: SkipBadRows = False,
    no_quotes: NoQuotes = False,
    encoding: Encoding = "utf-8",
    device: Device = "cpu",
) -> None:
    """Print a line of JSON for each text, in the file's order."""
    given = dict(locals())
    from ..text._predictions import json_lines

    with _opened(given) as (model, spool):
        for chunk in spool.chunks():
            sys.stdout.write(json_lines(model, chunk, list(dict.fromkeys(keep_column or ()))))


def embed(
    folder: Folder,
    file: File,
    target: Annotated[Path, Option("--out", help="The .npy file to write.")],
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    no_header: NoHeader = False,
    skip_bad_rows: SkipBadRows = False,
    no_quotes: NoQuotes = False,
    encoding: Encoding = "utf-8",
    device: Device = "cpu",
) -> None:
    """Write each text's embedding matrix, in the file's order."""
    given = dict(locals())
    from numpy.lib.format import write_array_header_1_0

    require_outputs(target, reading=[file])
    with _opened(given) as (model, spool):
        nothing = model.embed([]).numpy()
        shape, row_bytes = (spool.rows, *nothing.shape[1:]), 4 * math.prod(nothing.shape[1:])
        require_disk(target, spool.rows * row_bytes)
        with replacing(target) as output:
            header = {"descr": nothing.dtype.str, "fortran_order": False, "shape": shape}
            write_array_header_1_0(output, header)
            most = 1 + _CHUNK_BYTES // row_bytes
            for texts, _, _ in spool.chunks():
                for start in range(0, len(texts), most):
                    output.write(model.embed(texts[start : start + most]).numpy().tobytes())
    err.print(f"wrote {target}: float32 {list(shape)}")


def heatmap(
    folder: Folder,
    file: File,
    target: Annotated[Path, Option("--out", help="The .html file to write.")],
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    no_header: NoHeader = False,
    skip_bad_rows: SkipBadRows = False,
    no_quotes: NoQuotes = False,
    encoding: Encoding = "utf-8",
    device: Device = "cpu",
) -> None:
    """Write a page with each text coloured by attention, beside its prediction."""
    given = dict(locals())
    from ..text._heatmap import require_fit

    require_outputs(target, reading=[file])
    with _opened(given) as (model, spool):
        require_fit(spool.rows, tokens=0)  # before they are all in memory
        texts = [text for chunk in spool.chunks() for text in chunk.texts]
    page = str(model.heatmap(texts)).encode()
    with replacing(target) as output:
        output.write(page)
    err.print(f"wrote {target}: {len(texts):,} texts")
