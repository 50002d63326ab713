"""The commands of the text models. They import that extra only when they run."""

import json
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from .._files import replacing
from .common import err, out, parse_device, require_outputs

if TYPE_CHECKING:
    from ..text import TextModel

Folder = Annotated[Path, Argument(metavar="DIR", help="A folder written by train.")]
File = Annotated[Path, Argument(help="CSV, TSV or JSON Lines, in UTF-8.")]
TextColumn = Annotated[str | None, Option(help="The column of texts, if not text.")]
PairColumn = Annotated[str | None, Option(help="The column with each pair's second text.")]
LabelColumn = Annotated[str | None, Option(help="The column of labels, if not label.")]
NoQuotes = Annotated[bool, Option("--no-quotes", help='Read " as an ordinary character.')]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]


def _setting(text: str) -> Any:
    return Option(help=text, rich_help_panel="Changes to the preset")


def train(
    file: Annotated[Path, Argument(metavar="TRAIN", help="CSV, TSV or JSON Lines, in UTF-8.")],
    folder: Annotated[Path, Option("--out", help="The folder to save the model in.")],
    dev: Annotated[Path | None, Option(help="Keep the epoch that is best on this file.")] = None,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    label_column: LabelColumn = None,
    no_quotes: NoQuotes = False,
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
    from ..text import _datasets, _storage

    preset = preset or ("pairs" if pair_column else "small")
    if preset not in text.PRESETS:
        raise ValueError(f"--preset is {preset!r}, expected one of: {', '.join(text.PRESETS)}")
    base = text.PRESETS[preset]
    settings = replace(base, **{k: given[k] for k in vars(base) if given.get(k) is not None})
    _storage.require_free(folder)
    names = {"text": text_column or "text", "pair": pair_column, "label": label_column or "label"}
    columns = {role: [name] for role, name in names.items() if name}
    texts, labels = _datasets.read(file, columns, not no_quotes)
    known = sorted(set(labels))
    held_out = _datasets.read(dev, columns, not no_quotes, known) if dev else None
    err.print(
        f"{len(texts):,} rows, {len(known)} labels"
        + ("" if dev else "; no --dev, so the last epoch is kept")
    )
    place = parse_device(device)
    model = text.train(
        texts,
        labels,
        settings,
        dev=held_out,
        vectors=vectors,
        seed=seed,
        device=place,
        backend=backend,
    )
    model._columns = {role: column[0] for role, column in columns.items()}
    model.save(folder)
    err.print(f"saved {folder}")


def _open(
    folder: Path, file: Path, no_quotes: bool, device: str, **flags: str | None
) -> tuple["TextModel", list[Any], list[str]]:
    """Without a flag, a column has the name that it had in training, or else its usual one."""
    from ..text import TextModel, _datasets

    model = TextModel.load(folder)
    model.network.to(parse_device(device))
    if not model._pairs and flags.pop("pair"):
        raise ValueError(f"got --pair-column, though {folder} was trained on single texts")
    columns = {
        role: [flag] if flag else [model._columns.get(role, role), role]
        for role, flag in flags.items()
    }
    return model, *_datasets.read(file, columns, not no_quotes, model.labels)


def evaluate(
    folder: Folder,
    file: File,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    label_column: LabelColumn = None,
    no_quotes: NoQuotes = False,
    device: Device = "cpu",
) -> None:
    """Measure a model's accuracy on a labelled file."""
    flags = {"text": text_column, "pair": pair_column, "label": label_column}
    model, texts, labels = _open(folder, file, no_quotes, device, **flags)
    right = Counter(a for a, b in zip(labels, model.predict(texts), strict=True) if a == b)
    by_label = {k: {"rows": n, "correct": right[k]} for k, n in sorted(Counter(labels).items())}
    accuracy = right.total() / len(labels)
    if as_json:
        print(json.dumps({"accuracy": accuracy, "rows": len(labels), "labels": by_label}))
        return
    out.print(f"accuracy {accuracy:.1%} on {len(labels):,} rows")
    for label, counts in by_label.items():
        out.print(f"  {label!r}: {counts['correct']:,} of {counts['rows']:,}")


def predict(
    folder: Folder,
    file: File,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    no_quotes: NoQuotes = False,
    device: Device = "cpu",
) -> None:
    """Print a line of JSON for each text, in the file's order."""
    model, texts, _ = _open(folder, file, no_quotes, device, text=text_column, pair=pair_column)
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
    device: Device = "cpu",
) -> None:
    """Write each text's embedding matrix, in the file's order."""
    import numpy

    require_outputs(target, reading=[file, folder / "model.json"])
    model, texts, _ = _open(folder, file, no_quotes, device, text=text_column, pair=pair_column)
    embeddings = model.embed(texts).numpy()
    with replacing(target) as output:
        numpy.save(output, embeddings)
    err.print(f"wrote {target}: float32 {list(embeddings.shape)}")


def heatmap(
    folder: Folder,
    file: File,
    target: Annotated[Path, Option("--out", help="The .html file to write.")],
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    no_quotes: NoQuotes = False,
    device: Device = "cpu",
) -> None:
    """Write a page with each text coloured by attention, beside its prediction."""
    require_outputs(target, reading=[file, folder / "model.json"])
    model, texts, _ = _open(folder, file, no_quotes, device, text=text_column, pair=pair_column)
    page = str(model.heatmap(texts)).encode()
    with replacing(target) as output:
        output.write(page)
    err.print(f"wrote {target}: {len(texts):,} texts")
