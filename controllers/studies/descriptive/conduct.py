"""Runs a procedure of `steps.py` in a study: its questions go to the executor's process, and then into one sum."""

import itertools
from typing import Any

import numpy as np

from ..study import StudyClient
from .site_rows import answer
from .steps import Array, Question, Share, Steps, T


async def conduct(client: StudyClient, procedure: Steps[T], withheld: list[tuple[str, str]]) -> T:
    """Returns the result of `procedure`, and notes in the study's output what it has added to `withheld`."""
    answers: Any = None
    for step in itertools.count():
        try:
            asked = procedure.send(answers)
        except StopIteration as end:
            result: T = end.value
            break
        calls = {
            str(index): [question.function.__name__, list(question.arguments)]
            for index, question in enumerate(asked)
            if isinstance(question, Question)
        }
        computed = await client.compute(answer, calls) if calls else {}
        answers = [q.numbers if isinstance(q, Share) else computed[str(index)] for index, q in enumerate(asked)]
        summed = [index for index, q in enumerate(asked) if isinstance(q, Share) or q.is_summed]
        totals = await _sum(client, step, [answers[index] for index in summed])
        for index, array in zip(summed, totals, strict=True):
            answers[index] = array
    for what, why in withheld:
        client.withhold(what, why.replace("min_cell", f"min_cell ({client.floor})"))
    return result


async def _sum(client: StudyClient, step: int, arrays: list[Array]) -> list[Array]:
    """Sums `arrays` as one array of integers and one of floats, since there may be thousands of small ones."""
    kinds: list[str] = sorted({array.dtype.kind for array in arrays if array.size})
    if not kinds:
        return arrays
    joined = {kind: np.concatenate([array.ravel() for array in arrays if array.dtype.kind == kind]) for kind in kinds}
    left = dict(await client.sum(("step", step), joined))
    totals = []
    for array in arrays:
        if array.size:
            head, left[array.dtype.kind] = np.split(left[array.dtype.kind], [array.size])
            array = head.reshape(array.shape)
        totals.append(array)
    return totals
