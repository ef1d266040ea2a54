"""The names of a job's results.

A result is a commit that the job hands over when it ends, under a name: the models `last` and `best`, and each
workflow's output. `supervision/result_rules.py` decides which commit a name stands for. All other code takes a map from
name to checkpoint, and treats every name alike until it reads or writes the result's file.
"""

import re
from collections.abc import Collection
from typing import Annotated, TypeAlias

from msgspec import Meta

ResultName: TypeAlias = Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9_-]{0,63}\Z")]
"""A name becomes part of a path, so it is checked whenever a message is decoded.

It has no separator and no dot, and no capital letter, which some file systems would not tell from the small one.
"""

LAST = "last"
BEST = "best"
MODELS = (LAST, BEST)
"""The results that any workflow may produce. result.json lists them even if the job has neither."""
ALONE = "alone"
"""The name of the model that a site has trained alone. It is no result: it stays in the site's `models` folder."""


def output_name(workflow: int) -> str:
    """The result that is the output of the workflow with this index. The workflow's own name may be any text."""
    return f"output-{workflow + 1}"


def workflow_of_output(name: str) -> int | None:
    """The index of the workflow whose output the result is, or None if it is no output."""
    found = re.fullmatch(r"output-([1-9][0-9]*)", name)
    return int(found[1]) - 1 if found else None


def is_output(name: str) -> bool:
    return workflow_of_output(name) is not None


def outputs_before(workflow: int, names: Collection[str]) -> dict[int, str]:
    """Those of the results that are outputs of earlier workflows, by the index of each."""
    return {index: name for index in range(workflow) if (name := output_name(index)) in names}


def result_in_words(name: str) -> str:
    """What a message calls the result."""
    workflow = workflow_of_output(name)
    return f"the {name} model" if workflow is None else f"the output of workflow {workflow + 1}"


def replaced_names(produced: Collection[str]) -> list[str]:
    """The names under which earlier workflows' results no longer count, once a workflow has `produced` these.

    A new `last` ends the earlier `best` too, even if it brings none, since the two must come from one training.
    """
    return with_models(produced) if LAST in produced else list(produced)


def split_model_name(text: str) -> tuple[str, str]:
    """Split `JOB:best` into the job, or its folder, and the model's name. Without a name the model is `last`."""
    where, _, name = text.rpartition(":")
    return (where, name) if where and name in MODELS else (text, LAST)


def with_models(names: Collection[str]) -> list[str]:
    """`last` and `best`, and then the other `names`. Results are listed in this order."""
    return list(dict.fromkeys([*MODELS, *names]))
