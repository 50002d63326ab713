"""Files that users give by mistake, told by their first bytes so that an error can name them."""

_UNPACK = "; unpack it first"
_KINDS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; `git lfs pull` gets that",
    b"\x1f\x8b": "compressed with gzip" + _UNPACK,
    b"\xfd7zXZ\0": "compressed with xz" + _UNPACK,
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard" + _UNPACK,
    **{b"BZh%d1AY&SY" % level: "compressed with bzip2" + _UNPACK for level in range(1, 10)},
    b"PAR1\x15": "a Parquet file, which is not read; convert it first",
    b"\xba\x16\x4f\x2f": "a fastText model, which is not read; its word vectors end in .vec",
}
ZIP = b"PK\x03\x04"
START = 32  # bytes, which tell any of these


def wrong_kind(start: bytes, zip_expected: bool = False) -> str | None:
    """What the file is and what to do about it, to follow "it is". None for any other file."""
    if start.startswith(ZIP) and not zip_expected:
        return "a zip archive or an Excel workbook; unpack it, or save it as text"
    return next((kind for magic, kind in _KINDS.items() if start.startswith(magic)), None)
