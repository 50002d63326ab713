"""A model's folder: model.json, and the safetensors file that it names."""

import hashlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from .._files import replacing

KIND, FORMAT = "sase-fast text model", 1
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def _name(weights: bytes) -> str:
    return f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"


def _description(folder: Path) -> dict[str, Any]:
    path = folder / "model.json"
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{folder} is not a saved model: it has no model.json") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict) or found.get("kind") != KIND:
        raise ValueError(f"{path} was not written by sase-fast")
    if found.get("format") != FORMAT:
        raise ValueError(f"{path} has format {found.get('format')}; this sase-fast reads {FORMAT}")
    return found


def require_free(folder: Path) -> None:
    """Saving may replace an earlier model, and nothing else."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"cannot save to {folder}: {existing}: {error.strerror}") from None
    if (folder / "model.json").exists():
        _description(folder)


def save(folder: Path, description: dict[str, Any], state: dict[str, Tensor]) -> None:
    """The new weights get a new name, so the one rename of model.json switches everything."""
    require_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    earlier = _description(folder).get("weights", "") if (folder / "model.json").exists() else ""
    # Copies, since cuDNN keeps an LSTM's weights as views of one buffer.
    weights = safetensors.torch.save({name: t.cpu().clone() for name, t in state.items()})
    name = _name(weights)
    text = json.dumps({"kind": KIND, "format": FORMAT, "weights": name} | description)
    with replacing(folder / name) as file:
        file.write(weights)
    with replacing(folder / "model.json") as file:
        file.write(text.encode())
    if earlier != name and _WEIGHTS.fullmatch(earlier):
        (folder / earlier).unlink(missing_ok=True)


def load(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    description = _description(folder)
    name = str(description.get("weights"))
    if not _WEIGHTS.fullmatch(name):
        raise ValueError(f"{folder / 'model.json'} is damaged: it names no weights file")
    weights = (folder / name).read_bytes()
    if _name(weights) != name:
        raise ValueError(f"{folder / name} is damaged: its contents do not match its checksum")
    return description, safetensors.torch.load(weights)
