"""`statistics` and `kaplan_meier` equal pandas and lifelines on the pooled rows, and keep the floor."""

import itertools
import os
from pathlib import Path

import lifelines
import numpy as np
import pandas as pd
import pytest
from lifelines.datasets import load_lung
from scipy.optimize import linprog
from statsmodels.duration.survfunc import survdiff

from ccwf.controllers.studies.descriptive import site_rows
from ccwf.controllers.studies.descriptive.kaplan_meier import KaplanMeier
from ccwf.controllers.studies.descriptive.statistics import Statistics
from ccwf.controllers.studies.descriptive.steps import Question
from tests.studies.in_step import dealt, kaplan_meier, statistics
from tests.support.studies import run_studies

FLOOR = 5
ARMS = ["a", "b", "c"]
LEVELS = {"arm": ARMS, "stage": ["i", "ii", "iii", "iv"]}
HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
THAL = {3: "normal", 6: "fixed", 7: "reversible"}
CASES = [(seed, secure) for seed in range(24) for secure in (True, False)]


def close(expected):
    return pytest.approx(expected, rel=1e-8, abs=1e-8)


def is_small(count):
    return 0 < count < FLOOR


def compare_statistics(output, pooled, ranks):
    """Whatever is shown is right, and each quantile within `ranks` rows. Returns the names of what was compared."""
    compared = set()
    parts = [(output, pooled)]
    parts += [(group, pooled[pooled[output["by"]] == level]) for level, group in output.get("groups", {}).items()]
    for part, rows in parts:
        assert part["rows"] in (None, len(rows))
        for name, figures in part["columns"].items():
            values = rows[name].dropna()
            assert figures["count"] in (None, len(values))
            assert figures["missing"] in (None, len(rows) - len(values))
            for level, count in figures.get("levels", {}).items():
                assert count in (None, (values == level).sum())
            if figures.get("mean") is not None:
                assert figures["mean"] == close(values.mean())
                assert figures["std"] == close((values - values.iloc[0]).std())
                compared.add(name)
            for share, value in figures.get("quantiles", {}).items():
                if value is not None:
                    rank = float(share) * len(values)
                    assert (values < value).sum() - ranks <= rank <= (values <= value).sum() + ranks
            if histogram := figures.get("histogram"):
                counts = np.diff([0, *((values < edge).sum() for edge in histogram["edges"][1:-1]), len(values)])
                assert histogram["counts"] == counts.tolist()
    numbers = pooled[list(output["correlations"])]
    expected = (numbers - numbers.median()).corr()
    for x, y in itertools.permutations(numbers, 2):
        if (value := output["correlations"][x][y]) is not None:
            assert value == close(expected[x][y])
            compared.add((x, y))
    return compared


def on_intervals(rows, times):
    """Moves each time to the end of its interval. A row that outlasts the last one is censored there."""
    places = np.searchsorted(times, rows["time"])
    ends = np.array(times)[np.minimum(places, len(times) - 1)]
    return rows.assign(time=ends, event=rows["event"] * (places < len(times)))


def censored_early(rows, times):
    """Whether each row is censored before the mean of its interval's events, or with none there before its middle."""
    events = rows["time"][rows["event"] == 1]
    means = events.groupby(np.searchsorted(times, events)).mean()
    limits = [means.get(index, (start + end) / 2) for index, (start, end) in enumerate(itertools.pairwise([0, *times]))]
    return (rows["event"] == 0) & (rows["time"] < np.array([*limits, 0])[np.searchsorted(times, rows["time"])] - 1e-7)


def compare_curves(output, frames, secure=True):
    """Returns how many points of curves were compared."""
    curves = {name: curve for name, curve in output["groups"].items() if curve}
    if not curves:
        return 0
    pooled = pd.concat([rows.assign(site=site) for site, rows in enumerate(frames)], ignore_index=True)
    pooled = (pooled if "arm" in pooled else pooled.assign(arm="all"))[["time", "event", "arm", "site"]].dropna()
    pooled = pooled[pooled["arm"].isin(curves)]
    for name, curve in curves.items():
        own = pooled[pooled["arm"] == name]
        rows, is_early = on_intervals(own, curve["time"]), censored_early(own, curve["time"])
        assert curve["at_risk"] == [(rows["time"] >= time).sum() for time in curve["time"]]
        assert curve["events"] == [rows["event"][rows["time"] == time].sum() for time in curve["time"]]
        censored = rows[rows["event"] == 0]
        for end, early in zip(curve["time"], np.subtract(curve["at_risk"], curve["exposed"]), strict=True):
            within = censored.index[censored["time"] == end]
            assert early % FLOOR == 0
            assert not secure or -FLOOR <= early - is_early[within].sum() <= FLOOR // 2
            rows.loc[within[:early], "time"] = np.nextafter(end, 0) * (1 - 1e-9)
        fit = lifelines.KaplanMeierFitter().fit(rows["time"], rows["event"], timeline=curve["time"])
        assert curve["survival"] == close(fit.survival_function_.iloc[:, 0].tolist())
        assert curve["low"] == close(fit.confidence_interval_.iloc[:, 0].tolist())
        assert curve["high"] == close(fit.confidence_interval_.iloc[:, 1].tolist())
    if test := output["log_rank"]:
        rows = pooled[pooled["arm"].isin(test["groups"])]
        rows = rows[rows.groupby("site")["event"].transform("any")]
        statistic, p = survdiff(rows["time"], rows["event"], rows["arm"], strata=rows["site"])
        assert (test["statistic"], test["df"], test["p"]) == (close(statistic), len(test["groups"]) - 1, close(p))
    return sum(len(curve["time"]) for curve in curves.values())


@pytest.fixture(scope="module")
def institutions():
    lung = load_lung().dropna(subset="inst")
    lung["sex"] = lung["sex"].map({1: "male", 2: "female"})
    return [rows.drop(columns="inst") for _, rows in lung.groupby("inst")]


@pytest.mark.parametrize("by", [None, "sex"])
def test_statistics_of_the_lung_data(institutions, by):
    output = statistics(institutions, {"sex": ["male", "female"]}, by).output

    compared = compare_statistics(output, pd.concat(institutions), FLOOR)
    assert len(institutions) == 18
    assert compared >= set(institutions[0]) - {"sex"}
    assert compared >= set(itertools.permutations(["time", "status", "age", "meal.cal", "wt.loss"], 2))


@pytest.mark.parametrize("groups", [None, ["male", "female"]])
@pytest.mark.parametrize("interval", [None, 1, 30])
def test_curves_of_the_lung_data(institutions, groups, interval):
    names = {"time": "time", "status": "event"} | ({"sex": "arm"} if groups else {})
    frames = [rows[list(names)].rename(columns=names) for rows in institutions]

    output = kaplan_meier(frames, groups, interval).output

    assert compare_curves(output, frames) >= 8
    assert bool(output["log_rank"]) == bool(groups)


def test_a_secure_job_gives_the_same(institutions):
    frames = [pd.concat(institutions[site::4]).rename(columns={"sex": "arm", "status": "event"}) for site in range(4)]
    tables = {f"site-{index}": rows for index, rows in enumerate([*frames, frames[0].iloc[:0]])}

    description, curves = run_studies(
        tables, Statistics(by="arm"), KaplanMeier(time="time", event="event", by="arm")
    ).outputs

    assert len(compare_statistics(description, pd.concat(frames), FLOOR)) > 20
    assert compare_curves(curves, frames) >= 8
    assert curves["log_rank"]


@pytest.mark.parametrize("secure", [True, False])
def test_statistics_of_the_heart_data(secure):
    if not (folder := os.environ.get("CCWF_HEART_DATA")):
        pytest.skip("CCWF_HEART_DATA does not name a directory with the UCI Heart Disease files")
    frames = [
        pd.read_csv(path, names=HEART.split(","), na_values="?")
        for path in sorted(Path(folder).glob("processed.*.data"))
    ]
    frames = [rows.assign(thal=rows["thal"].map(THAL)) for rows in frames]

    output = statistics(frames, {"thal": list(THAL.values())}, secure=secure).output

    compared = compare_statistics(output, pd.concat(frames), FLOOR * (1 if secure else 4))
    assert compared >= {"age", "sex", "trestbps", "chol", "thalach", "oldpeak", ("age", "sex")}
    assert not secure or compared >= {("age", "trestbps"), ("age", "chol"), ("chol", "trestbps")}


def random_sites(seed, secure):
    """Rows with missing values and rare levels, split unevenly. At least one site is empty."""
    random = np.random.default_rng(seed)
    size = int(random.choice([12, 40, 150, 600])) * (1 if secure else 2)
    x = random.normal(size=size)
    rows = pd.DataFrame(
        {
            "large": 1e9 + x,
            "tiny": 1e-20 * (x + random.normal(size=size)),
            "skewed": random.lognormal(0, 2, size) * random.choice([-1, 1]),
            "age": np.round(60 + 9 * x),
            "flag": (random.random(size) < random.choice([0.01, 0.1, 0.5])).astype(float),
            "other_flag": (x > random.normal()).astype(float),
            "arm": random.choice(ARMS, size, p=random.dirichlet([2, 2, 1])),
            "stage": random.choice([*LEVELS["stage"], "unlisted"], size, p=random.dirichlet([3, 2, 1, 0.5, 0.1])),
            "time": np.round(random.exponential(100, size), random.integers(-1, 3)),
            "event": (random.random(size) < random.choice([0.05, 0.6, 0.8, 1])).astype(float),
        }
    )
    for name in rows:
        rows[name] = rows[name].mask(random.random(size) < random.choice([0, 0, 0.01, 0.2]))
    count = int(random.integers(3, 7) if secure else random.integers(1, 3))
    sites = random.choice(count, size, p=random.dirichlet([1 if secure else 30] * count))
    return [rows[sites == site] for site in range(count + 1)]


def random_statistics(seed, secure):
    frames = [rows.drop(columns=["time", "event"]) for rows in random_sites(seed, secure)]
    return frames, statistics(frames, LEVELS, "arm" if seed % 4 else None, secure)


def random_curves(seed, secure):
    frames = [rows[["time", "event", "arm"][: 2 + seed % 2]] for rows in random_sites(seed, secure)]
    return frames, kaplan_meier(frames, ARMS if seed % 2 else None, [None, 1, 25][seed % 3], secure)


@pytest.fixture(scope="module")
def described():
    return [(secure, *random_statistics(seed, secure)) for seed, secure in CASES]


@pytest.fixture(scope="module")
def estimated():
    return [(secure, *random_curves(seed, secure)) for seed, secure in CASES]


def test_statistics_of_random_splits(described):
    compared = [
        compare_statistics(run.output, pd.concat(frames), 2 * FLOOR * (1 if secure else len(frames)))
        for secure, frames, run in described
    ]

    assert sum("large" in names for names in compared) > 35
    assert sum(("large", "tiny") in names for names in compared) > 12


def test_curves_of_random_splits(estimated):
    points = [compare_curves(run.output, frames, secure) for secure, frames, run in estimated]

    assert sum(count > 3 for count in points) > 15
    assert sum(bool(run.output["log_rank"]) for _, _, run in estimated) > 5


def test_unequal_censoring_does_not_pass_for_an_effect():
    random, arms = np.random.default_rng(0), np.arange(230) % 2
    found, errors = 0, []
    for _ in range(200):
        death, censoring = random.exponential(365, 230), random.exponential(365 / np.array([0.2, 0.7])[arms])
        rows = {"time": np.ceil(np.minimum(death, censoring)), "event": death <= censoring, "arm": np.array(ARMS)[arms]}
        output = kaplan_meier(dealt(pd.DataFrame(rows)), ARMS[:2]).output
        found += output["log_rank"]["p"] < 0.05
        errors.append(
            np.mean(output["groups"]["b"]["survival"] - np.exp(-np.array(output["groups"]["b"]["time"]) / 365))
        )

    assert 3 <= found <= 18
    assert abs(np.mean(errors)) < 0.02


def pinned_small_sums(truth, known):
    """The small cells, and small sums of a line's or a column's cells, that follow from the `known` sums."""
    equations = np.array([mask.ravel() for mask in known], dtype=float).reshape(-1, truth.size)
    suspects = []
    for line, column in np.ndindex(truth.shape):
        for index in ((line, column), (line, slice(None)), (slice(None), column)):
            mask = np.zeros(truth.shape)
            mask[index] = 1
            mask[:, -1] = 0  # Rows without a value are counted openly.
            if is_small((mask * truth).sum()) and not any((mask == other).all() for other in suspects):
                suspects.append(mask)
    pinned = []
    for mask in suspects:
        least, most = (
            linprog(sign * mask.ravel(), A_eq=equations, b_eq=equations @ truth.ravel(), bounds=(0, truth.sum())).fun
            for sign in (1, -1)
        )
        if -most - least < 1:
            pinned.append(mask)
    return pinned


def shown_sums(output, name, cells):
    """Each count that is shown of a column, as a mask over its table of strata by `cells`. The last cell is missing."""
    groups = list(output.get("groups", {}).values())
    for lines, part in [(slice(None), output), *enumerate(groups)]:
        figures = part["columns"][name]
        sums = [(slice(None), part["rows"]), (slice(-1), figures["count"]), (-1, figures["missing"])]
        sums += enumerate(figures.get("levels", {}).values())
        if histogram := figures.get("histogram"):
            places = [0, *(cells.index(edge) + 1 for edge in histogram["edges"][1:-1]), -1]
            sums += [
                (slice(*ends), count)
                for ends, count in zip(itertools.pairwise(places), histogram["counts"], strict=True)
            ]
        for columns, count in sums:
            if count is not None:
                assert columns == -1 or not is_small(count)
                mask = np.zeros((len(groups) + 1, len(cells) + 2))
                mask[lines, columns] = 1
                yield mask


def test_no_small_count_is_shown_or_follows_from_the_others(described):
    for _, frames, run in described:
        rows, output = pd.concat(frames), run.output
        arms = list(output.get("groups", ()))
        strata = [arms.index(arm) if arm in arms else len(arms) for arm in rows["arm"]]
        for name in ("stage", "age", "flag"):
            if name in LEVELS:
                cells = LEVELS[name]
                places = [cells.index(level) if level in cells else len(cells) for level in rows[name]]
            else:
                histogram = output["columns"][name]["histogram"]
                histograms = [
                    histogram,
                    *(part["columns"][name]["histogram"] for part in output.get("groups", {}).values()),
                ]
                cells = sorted({edge for each in histograms if each for edge in each["edges"][1:-1]})
                places = np.searchsorted(cells, rows[name], "right")
            truth = np.zeros((len(arms) + 1, len(cells) + 2))
            np.add.at(truth, (strata, np.where(rows[name].isna(), -1, places)), 1)

            assert not pinned_small_sums(truth, list(shown_sums(output, name, cells)))


def test_no_figure_is_an_extreme_or_one_rows_value_or_settles_a_small_cell(described):
    for _, frames, run in described:
        pooled, output = pd.concat(frames), run.output
        parts = [
            (output, pooled),
            *((part, pooled[pooled["arm"] == arm]) for arm, part in output.get("groups", {}).items()),
        ]
        for (part, rows), name in itertools.product(parts, output["correlations"]):
            figures, values = part["columns"][name], rows[name].dropna()
            for share, value in figures["quantiles"].items():
                if value is not None:
                    assert not is_small((values == value).sum())
                    assert min(float(share), 1 - float(share)) * len(values) >= FLOOR - 0.5
            if figures["mean"] is not None:
                assert len(values) >= FLOOR
                assert "flag" not in name or not values.value_counts().map(is_small).any()
        for name in ("flag", "other_flag"):
            unshown = pooled[
                ~pooled["arm"].isin(
                    [a for a, part in output.get("groups", {}).items() if part["columns"][name]["mean"] is not None]
                )
            ]
            assert output["columns"][name]["mean"] is None or not unshown[name].value_counts().map(is_small).any()
        if output["correlations"]["flag"]["other_flag"] is not None:
            assert not pooled[["flag", "other_flag"]].value_counts().map(is_small).any()


def test_no_interval_has_a_small_count_of_events_or_of_censored_rows(estimated):
    for secure, frames, run in estimated:
        for name, curve in run.output["groups"].items():
            if curve:
                censored = -np.diff([*curve["at_risk"], 0]) - curve["events"]
                assert not any(map(is_small, [*curve["at_risk"], *curve["events"], *censored]))
                for rows in () if secure else frames:
                    own = rows.dropna() if name == "all" else rows[rows["arm"] == name].dropna()
                    assert not on_intervals(own, curve["time"]).value_counts().map(is_small).any()


def test_without_masks_no_site_sends_a_small_count(described, estimated):
    checked = 0
    for secure, _, run in [*described, *estimated]:
        for question, by_site in () if secure else run.sent:
            for own in by_site:
                if not isinstance(question, Question):
                    counts = own[own > 1]  # A flag is 0 or 1.
                elif question.function is site_rows.probe:
                    counts = np.diff(own[: len(question.arguments[4])], prepend=0)
                elif question.function is site_rows.below:
                    counts = np.diff(own, prepend=0)
                elif question.function is site_rows.products:
                    counts = own[0]
                else:
                    counts = own if question.function is site_rows.rows else own[:0]
                    assert question.function.__name__ in (
                        "rows",
                        "moments",
                        "numbers_sum",
                        "has_fractions",
                        "log_rank_terms",
                    )
                assert not any(map(is_small, counts.ravel()))
                checked += counts.size
    assert checked > 5_000
