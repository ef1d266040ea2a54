"""Recognising what must not travel with a job by accident: keys, kits, results, and files that tend to hold data."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

HEAD_BYTES = 4096  # of a file, by which it is recognised
MAX_UNPACKED = 32 * 2**20  # bytes of one archive that are searched for keys
MAX_MEMBER = 4 * 2**20  # a zip archive's larger members are not searched
MAX_NESTING = 3  # of archives within archives

WEIGHTS = "a file of weights or arrays"
_SUFFIXES = {
    "a table": "csv tsv tab psv dat data arff jsonl ndjson parquet pq feather arrow orc avro xls xlsx xlsm xlsb ods "
    "numbers sav zsav por dta sas7bdat xpt rds rda rdata mat hl7 vcf bcf bam cram sam fastq fq h5ad",
    "a database": "db db3 sqlite sqlite3 duckdb ddb mdb accdb dbf lmdb dump",
    "a scan": "dcm dicom ima nii nrrd nhdr mha mhd mgh mgz mnc hdr img tif tiff svs ndpi mrxs scn czi lif nd2 vsi "
    "edf bdf fif",
    "a picture": "png jpg jpeg jp2 bmp gif webp heic mp4 avi mov",
    WEIGHTS: "safetensors pt pth ckpt npz npy onnx h5 hdf5 hdf keras pb tflite gguf bin pkl "
    "pickle joblib msgpack ubj cbm nemo mlmodel nc zarr tfrecord tfrecords",
    "an archive": "zip tar tgz tbz tbz2 txz gz bz2 xz zst lz4 lzma z 7z rar",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_CODE = (".py", ".pyi", ".sh", ".md", ".yaml", ".yml", ".toml", ".conf")  # so `read.csv.py` is no table
_CREDENTIALS = re.compile(  # whole file names, in lower case
    r"(.*[._-])?(credentials?|secrets?|passwords?|passwd|token|api[_-]?keys?)(\.(json|ya?ml|toml|ini|cfg|conf|txt))?"
    r"|client_secret.*\.json|kaggle\.json|_netrc|pgpass\.conf"
)
_CELL_SEPARATOR = re.compile(rb"[\t|]|[,;](?! )")  # in prose a space follows a comma
# A list of records or of rows, a record on each line, or a data frame as pandas writes it by default.
_ROWS_IN_JSON = re.compile(rb'\s*(\[\s*[\[{]|\{.*\}\r?\n\{|\{\s*"[^"]*":\s*\{\s*"0":)')

_KEY_STORES = (".p12", ".pfx", ".jks", ".keystore")
# A header alone is no key, as code may look for one. What follows it may be quoted, as it is in JSON or Python.
# The words are sought first, which in a large file is many times quicker than a pattern's search.
_KEY_TEXTS = {
    b"PRIVATE KEY": rb"""(?: BLOCK)?-----(?:\\+[rn]|[\s"'+,#]|[\w-]+: [ -\[\]-~]*+){0,200}+[A-Za-z0-9+/]{40}""",
    b"PuTTY-User-Key-File-": rb"\d: ",
    b"AGE-SECRET-KEY-1": rb"[0-9A-Z]{58}",
}
# DER: a sequence that opens with the version and then an algorithm (PKCS #8), a modulus (RSA) or a secret (EC).
_KEY_IN_DER = re.compile(
    rb"\x30(?:\x82..|\x81.|[\x20-\x7f])\x02\x01(?:\x00\x30.\x06|\x00\x02[\x81\x82]|\x01\x04)", re.S
)
_RESULT = re.compile(rb'\s*\{\s*"format": ?\d+,\s*"job_id": ?"')
_REPORT = re.compile(rb"<!doctype html>.*script-src 'nonce-.*<link rel=\"icon\" href=\"data:,\">", re.S)


def data_kind(name: str, head: bytes) -> str | None:
    """The kind of private data that a file seems to hold, such as "a table", judged by its path and first bytes."""
    if head.startswith(b"SQLite format 3\0"):
        return "a database"
    if head[128:132] == b"DICM":
        return "a scan"
    path = PurePosixPath(name.lower())
    if _CREDENTIALS.fullmatch(path.name):
        return "a file of passwords or tokens"
    if path.name.endswith(_CODE):
        return None
    if _holds_rows(path, head.removeprefix(codecs.BOM_UTF8)):
        return "a table"
    # Any suffix counts, as in rows.csv.gz, rows.csv.bak, jobs.db-wal and rows.parquet/part-0.
    suffixes = re.findall(r"(?<=[^/])\.([a-z0-9]+)", name.lower())
    return next((_KINDS[suffix] for suffix in suffixes if suffix in _KINDS), None)


def _holds_rows(path: PurePosixPath, head: bytes) -> bool:
    """Whether a file of a kind that also holds settings or prose begins as a table does."""
    if path.suffix == ".json":
        return _ROWS_IN_JSON.match(head) is not None
    if path.suffix not in (".txt", "") or re.search("requirements|constraints", str(path)):
        return False
    lines = [line for line in head.splitlines() if line]
    if len(head) >= HEAD_BYTES - len(codecs.BOM_UTF8):
        lines = lines[:-1]  # the last line is cut short
    separators = {len(_CELL_SEPARATOR.findall(line)) for line in lines}
    return len(lines) > 1 and len(separators) == 1 and separators != {0}


def holds_key(name: str, contents: bytes, nesting: int = 0) -> bool:
    """Whether the file holds a private key. An archive's members are searched too."""
    if name.lower().endswith(_KEY_STORES) or _KEY_IN_DER.match(contents):
        return True
    is_utf_16 = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell saves text
    text = contents.replace(b"\0", b"") if is_utf_16 else contents
    if any(words in text and re.search(words + rest, text) for words, rest in _KEY_TEXTS.items()):
        return True
    members = _members(contents) if nesting < MAX_NESTING else ()
    return any(holds_key(member, data, nesting + 1) for member, data in members)


def is_kit(directory: Path) -> bool:
    """Whether the directory is a participant's kit or a project's ca/, even if its keys are to be left out."""
    if b'"server_key"' in _head(directory / "kit.json"):
        return True
    return any(b"PRIVATE KEY" in _head(directory / name) for name in ("keys.json", "authority.json"))


def is_result(path: Path) -> bool:
    """Whether the file is a job's result or report, under any name that keeps its suffix."""
    pattern = {".json": _RESULT, ".html": _REPORT}.get(path.suffix.lower())
    return pattern is not None and pattern.match(_head(path)) is not None


def _head(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():  # opening a pipe would block
            with path.open("rb") as file:
                return file.read(HEAD_BYTES)
    return b""


def _members(contents: bytes) -> Iterator[tuple[str, bytes]]:
    """What a zip archive or a compressed file holds. A tar archive needs no unpacking to be searched."""
    if not contents.startswith((b"PK\x03\x04", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")):
        return
    import bz2
    import gzip
    import lzma
    import zipfile
    import zlib

    unreadable = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
    with suppress(*unreadable):
        if not contents.startswith(b"PK"):
            unpacker = {b"\x1f": gzip, b"B": bz2, b"\xfd": lzma}[contents[:1]]
            yield "", unpacker.open(io.BytesIO(contents)).read(MAX_UNPACKED)
            return
        archive = zipfile.ZipFile(io.BytesIO(contents))
        room = MAX_UNPACKED
        for member in sorted(archive.infolist(), key=lambda member: member.file_size):
            room -= member.file_size
            if room < 0 or member.file_size > MAX_MEMBER:
                return
            with suppress(*unreadable), archive.open(member) as file:
                yield member.filename, file.read(MAX_MEMBER)
