import ast
from pathlib import Path

import ccwf


def test_type_checkers_see_the_public_names_that_exist_at_run_time():
    nodes = ast.walk(ast.parse(Path(ccwf.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level]
    exported = {alias.asname: node.module for node in imports for alias in node.names}
    del exported["__version__"]  # which is imported at run time too
    assert exported == {name: module for module, names in ccwf._HOMES.items() for name in names}
    assert dir(ccwf) == ccwf.__all__ == sorted(exported)
