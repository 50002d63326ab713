"""The results in bench/results, and the generation of the CPU that gave each.

A virtual machine calls its CPU only "AMD EPYC" or "Intel(R) Xeon(R) Processor", so cpus.json has
the generation. It goes with a checksum, so that a new result cannot inherit the old one's CPU.
"""

import hashlib
import json
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
CPUS = Path(__file__).parent / "cpus.json"


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def checksum(result):
    return hashlib.sha256(json.dumps(result).encode()).hexdigest()[:12]


def read(name):
    """A CPU result, with its CPU's generation under "cpu"."""
    result, entry = load(name), json.loads(CPUS.read_bytes()).get(name, {})
    if entry.get("checksum") != checksum(result):
        raise SystemExit(f'{name}.json is new. Name its CPU: python bench/tables.py --cpu "Zen 4"')
    return result | {"cpu": entry["cpu"]}


def name_new_results(cpu):
    before, after = json.loads(CPUS.read_bytes()), {}
    for name in sorted(path.stem for path in RESULTS.glob("cpu-*.json")):
        entry = {"cpu": cpu, "checksum": checksum(load(name))}
        unchanged = before.get(name, {}).get("checksum") == entry["checksum"]
        after[name] = before[name] if unchanged else entry
    CPUS.write_text(json.dumps(after, indent=1) + "\n")
