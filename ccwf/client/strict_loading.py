"""Whether a script needs every tensor of the model in every task, as far as its source shows."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def loads_strictly(folder: Path) -> bool:
    """True if the job passes received `params` straight to PyTorch's `load_state_dict`, and never with `strict=False`.

    Such a script would fail for a tensor that it is not given, and overwrites all of its own in each task anyway.
    """
    found = False
    for tree in _trees(folder):
        nodes = list(ast.walk(tree))
        assignments = [node for node in nodes if isinstance(node, ast.Assign) and _is_params(node.value)]
        received = {ast.unparse(target) for node in assignments for target in node.targets}
        for node in nodes:
            match node:
                case ast.Call(ast.Attribute(attr="load_state_dict"), [given, *others], keywords):
                    strict = others[:1] + [keyword.value for keyword in keywords if keyword.arg in ("strict", None)]
                    if any(ast.unparse(value) != "True" for value in strict):
                        return False
                    found |= _is_params(given) or ast.unparse(given) in received
    return found


def _trees(folder: Path) -> Iterator[ast.Module]:
    for path in folder.rglob("*.py"):
        with suppress(OSError, SyntaxError, ValueError, RecursionError):  # a file that the script cannot import either
            source = path.read_bytes()
            if b"load_state_dict" in source:
                yield ast.parse(source)


def _is_params(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "params"
