"""What a table's file leaves open, and its site has to say."""

import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, structs

from ..errors import Error, shareable


class TableSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """`table` in a site's settings.yaml, or a file beside the table. None stands for a setting that is not given."""

    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    skip: Annotated[int, Meta(ge=0)] | None = None
    """The number of lines above the header."""
    header: bool | tuple[str, ...] | None = None
    """The columns' names, for a file that has none; or True, for a header that looks like a row of values."""
    missing: tuple[str | int | float, ...] | None = None
    """What stands for a missing value, besides an empty cell."""

    def __post_init__(self) -> None:
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n\0'):
            raise ValueError(r'separator must be one character in double quotes, such as ";", or "\t" for a tab')
        if self.header is False or self.header == ():
            raise ValueError("header must list the columns' names, if the file has none")
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise ValueError("encoding must be a name such as utf-8, utf-16 or cp1252") from None

    def overlaid(self, other: "TableSettings") -> "TableSettings":
        given = {key: value for key, value in structs.asdict(other).items() if value is not None}
        return structs.replace(self, **given)


def settings_beside(table: Path) -> TableSettings:
    """Those in the file that is named like the table, with .yaml added."""
    path = table.parent / f"{table.name}.yaml"
    if os.path.lexists(path.with_suffix(".yml")):
        ignored = Error(f"{table.name}.yml would be ignored. Rename it to {path.name}.")
        raise shareable(ignored, "a .yml file beside a table would be ignored. Rename it to .yaml.")
    try:
        return _read(path, path.name) if os.path.lexists(path) else TableSettings()
    except Error as error:  # the table's name stays at the site, since it may be a patient's
        raise shareable(error, "the file of settings beside a table has a fault") from None


def _read(path: Path, shown: str) -> TableSettings:
    """Values are loaded as text and typed by their key, since YAML would take `no` for false and `010` for 8."""
    import yaml

    keys = ", ".join(TableSettings.__struct_fields__)
    try:
        data = path.read_bytes()
        given = yaml.load(data, yaml.BaseLoader) or {}
        settings = msgspec.convert(given, TableSettings, strict=False)
        written = yaml.compose(data, yaml.BaseLoader)
        if written is not None and len(written.value) > len(given):
            raise Error(f"{shown}: a key is given twice.")
        return settings
    except OSError as error:
        raise Error(f"cannot read {shown}: {error.strerror}.") from None
    except msgspec.ValidationError as error:
        raise Error(f"{shown}: {error}. Its keys are {keys}. Put text in double quotes.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise Error(f'{shown}: this is not valid YAML. Put text in double quotes, as in decimal: ",".') from None
