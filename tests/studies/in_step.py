"""Runs the procedures of `statistics` and `kaplan_meier` at several sites, step by step and without the engine."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ccwf.controllers.studies.descriptive.kaplan_meier import Curves
from ccwf.controllers.studies.descriptive.statistics import Description
from ccwf.controllers.studies.descriptive.steps import Floor, Share
from ccwf.controllers.studies.table import MISSING, UNLISTED, Table
from ccwf.controllers.studies.variables import Schema


@dataclass
class Run:
    output: dict
    withheld: list
    sent: list
    """Each summed question, with what each site added."""
    sums: int


def statistics(frames, levels=None, by=None, secure=True, floor=5):
    return _run(frames, levels or {}, lambda schema: Description(Floor(floor, secure), schema, by))


def kaplan_meier(frames, groups=None, interval=None, secure=True, floor=5):
    """The frames have the columns time, event and, with `groups`, arm."""
    by = "arm" if groups else None

    def curves(schema):
        return Curves(Floor(floor, secure), "time", "event", by, tuple(groups or ["all"]), interval)

    return _run(frames, {"arm": groups} if groups else {}, curves)


def dealt(frame, sites=3):
    return [frame.iloc[site::sites] for site in range(sites)]


def _table(frame, schema):
    codes = {}
    for name, levels in schema.levels.items():
        found = pd.Index(levels, dtype=object).get_indexer(frame[name].astype(object))
        codes[name] = np.where(frame[name].isna(), MISSING, np.where(found < 0, UNLISTED, found)).astype(np.int64)
    numbers = {name: frame[name].to_numpy(float) for name in frame if name not in codes}
    return Table(schema, numbers, codes, np.arange(len(frame)) + 2)


def _run(frames, levels, make):
    schema = Schema(tuple(frames[0].columns), {name: tuple(each) for name, each in levels.items()})
    tables = [_table(frame, schema) for frame in frames]
    makers = [make(schema) for _ in tables]
    procedures = [maker.make() for maker in makers]
    answers, sent, sums = [None] * len(tables), [], 0
    while True:
        asked, outputs = [], []
        for procedure, answer in zip(procedures, answers, strict=True):
            try:
                asked.append(procedure.send(answer))
            except StopIteration as end:
                outputs.append(end.value)
        if outputs:
            assert outputs == [outputs[0]] * len(tables)
            assert all(maker.withheld == makers[0].withheld for maker in makers)
            return Run(outputs[0], makers[0].withheld, sent, sums)
        answers, before = [[] for _ in tables], len(sent)
        for questions in zip(*asked, strict=True):
            own = [
                question.numbers if isinstance(question, Share) else question.function(table, *question.arguments)
                for question, table in zip(questions, tables, strict=True)
            ]
            if isinstance(questions[0], Share) or questions[0].is_summed:
                sent.append((questions[0], own))
                own = [_exact_sum(own) for _ in tables]
            for answer, array in zip(answers, own, strict=True):
                answer.append(array)
        sums += len(sent) > before


def _exact_sum(arrays):
    stacked = np.stack(arrays)
    return np.apply_along_axis(math.fsum, 0, stacked) if stacked.dtype.kind == "f" else np.asarray(stacked.sum(axis=0))
