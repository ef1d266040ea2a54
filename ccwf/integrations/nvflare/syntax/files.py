"""NVFlare's configuration files, in any of its three formats, from within the job folder alone."""

import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path

import yaml

from ....config.text_file import read_text
from ....config.tree import Findings, Node
from ....config.typed_values import NULLS
from ....config.yaml_reader import parse_yaml
from ....errors import ConfigError, escaped
from ....job.files.folder import working_tree
from ..file_names import SUFFIXES
from .hocon import JOINED, REFERENCE, Keys, parse_hocon

MAX_INCLUDES = 50
_TYPED = {f"tag:yaml.org,2002:{kind}" for kind in ("bool", "int", "float")}
_FLOAT = r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+"  # which OmegaConf adds to YAML 1.1


def find(directory: Path, stem: str) -> Path | None:
    """The file of this stem that NVFlare would read, among its formats."""
    names = {path.name for path in directory.glob("*")}  # listed, so that case counts on any file system
    return next((directory / f"{stem}{suffix}" for suffix in SUFFIXES if f"{stem}{suffix}" in names), None)


def read_file(path: Path, folder: Path, findings: Findings) -> Node:
    """The file as a mapping whose substitutions are still to be made. Raises a ConfigError if it is no such thing."""
    budget = iter(range(MAX_INCLUDES))

    def hocon(path: Path, within: Keys) -> Node:
        def include(name: Node, within: Keys) -> Node:
            text = str(name.value)
            target = Path(os.path.normpath(path.parent / text))
            # Check the path's spelling too: "../../my-job/x.conf" is inside only until a site unpacks the folder.
            climbs = os.path.normpath(os.path.join(os.path.relpath(path.parent, folder), text))  # noqa: PTH118
            if re.match(r"[/~]|\w+:|.*\0", text) or climbs.startswith("..") or not _inside(target, folder):
                raise ConfigError(name.says(f"cannot include {text!r}, which is outside the job folder. Copy it in."))
            if not os.path.isfile(target):  # noqa: PTH113
                raise ConfigError(name.says(f"cannot include {text!r}: there is no such file."))
            if next(budget, None) is None:
                raise ConfigError(name.says(f"there are more than {MAX_INCLUDES} includes, or one includes itself."))
            return hocon(target, within)

        return parse_hocon(read_text(path), str(path), include, findings, within)

    if not _inside(path, folder):
        raise ConfigError(escaped(f"{path}: this link leads out of the job folder. Copy its target in."))
    if path.suffix == ".json":
        _check_json(path)
    if path.suffix in (".json", ".conf"):
        return hocon(path, ())
    root = _as_omegaconf(parse_yaml(read_text(path), str(path), findings))
    if not isinstance(root.value, dict):
        raise ConfigError(root.says("expected a mapping."))
    return root


def _inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(working_tree(folder))


def _check_json(path: Path) -> None:
    try:
        if not isinstance(json.loads(read_text(path), parse_int=str), dict):
            raise ConfigError(escaped(f"{path}:1: expected a mapping."))
    except json.JSONDecodeError as error:
        raise ConfigError(escaped(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.")) from None
    except RecursionError:
        raise ConfigError(escaped(f"{path}:1: values are nested too deep.")) from None


def _as_omegaconf(node: Node) -> Node:
    """Rewrite a YAML tree as OmegaConf reads it for NVFlare: with `${path}`, and with the scalars of YAML 1.1."""
    if not isinstance(node.value, str):
        for entry in node.value.values() if isinstance(node.value, dict) else node.value:
            _as_omegaconf(entry)
    elif len(pieces := re.split(r"\$\{([^{}]+)\}", node.value)) > 1:
        parts = [Node(text, node.source, node.line, REFERENCE if n % 2 else "str") for n, text in enumerate(pieces)]
        node.value = [part for part in parts if part.value]
        node.tag = JOINED
    elif not node.tag and node.value not in NULLS:
        if (value := _typed_scalar(node.value)) is None:
            node.tag = "str"
        elif math.isfinite(value):
            node.value = str(value).lower()
    return node


def _typed_scalar(text: str) -> float | None:
    """The boolean or number that unquoted text is in YAML 1.1, where `no` is false and `010` is 8."""
    if len(text) > 100:
        return None
    if re.fullmatch(_FLOAT, text):
        return float(text.replace("_", ""))
    with suppress(ValueError):  # such as `0x_`
        if yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False)) in _TYPED:
            value: float = yaml.safe_load(text)
            return value
    return None
