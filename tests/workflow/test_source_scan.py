import pytest

from ccwf.workflow.source_scan import imports_in


@pytest.mark.parametrize(
    "source",
    [
        b"import torch",
        b"import os, torch.nn as nn",
        b"from torch.optim import SGD",
        b"import os; import torch",
        b"try: import torch\nexcept ImportError: pass",
        b"import os, \\\n    torch",
        b"def train():\n    import torch",
        b"\xef\xbb\xbfimport torch\r\n",
        b"# coding: latin-1\nimport torch  # caf\xe9",
        b"import torch\npattern = '\\d'",
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_import_statement_counts_however_it_is_written(source):
    assert imports_in([b"import numpy", source], "torch")


@pytest.mark.parametrize(
    "source",
    [
        b'"""To load the result:\n\nimport torch\n"""',
        b"# import torch",
        b"import torchvision",
        b"from .torch import helper",
        b"from backends import torch",
        b"import torch\nprint 'this cannot run'",
        b"import torch\0",
    ],
)
def test_a_mere_mention_or_a_file_that_cannot_run_does_not(source):
    assert not imports_in([source], "torch")
