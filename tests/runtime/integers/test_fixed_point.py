"""The arithmetic of a round in integers, with no messages."""

import asyncio
import math
from fractions import Fraction
from unittest.mock import Mock

import numpy as np
import pytest

from ccwf.errors import Error
from ccwf.runtime.shards.ring_shards import add_vector, offered_shard
from ccwf.runtime.shards.summing import Masking
from ccwf.runtime.sums.exact_encoding import ExactEncoding, checked_arrays
from ccwf.tensors.average import Term, average, start_from
from ccwf.tensors.fixed_point.blocks import BLOCK_NUMBERS
from ccwf.tensors.fixed_point.figures import TensorVote, measure, no_figures
from ccwf.tensors.fixed_point.new_model import NewModel
from ccwf.tensors.fixed_point.totals import RoundTotals
from ccwf.tensors.fixed_point.vector import IntegerVector, SiteIntegers
from ccwf.tensors.frozen.known_parts import KnownParts
from ccwf.tensors.frozen.split_model import split_on
from ccwf.tensors.layout import TensorError, numpy_dtype
from ccwf.tensors.packed import mark_constants, pack
from ccwf.tensors.shards.dealing import deal
from ccwf.tensors.update import pack_update

SIZE = 2048  # numbers, which is enough for 8 bits


class Summed:
    """Both sums of a round. `clipping` is each site's clip_norm, if that is not the round's."""

    def __init__(self, base, updates, weights=None, bits=None, clip_norm=None, clipping=None, buffers=None):
        self.base = mark_constants(pack(base))
        self.updates = [
            pack_update(update, self.base, buffers=buffers[index] if buffers else ())[0]
            for index, update in enumerate(updates)
        ]
        self.weights = weights or [1] * len(updates)
        self.clip_norm = clip_norm
        options = {"counted": True, "omitted": (), "sites": len(updates)}
        limits = clipping or [clip_norm] * len(updates)
        self.measured = [
            measure(f"site {index}", update, self.base, weight=self.weights[index], clip_norm=limits[index], **options)
            for index, update in enumerate(self.updates)
        ]
        encoding = ExactEncoding.of(self.measured[0].figures)
        total = np.zeros(encoding.nbytes, np.uint8)
        for measured in self.measured:
            encoding.add(total, encoding.encode(checked_arrays(measured.figures, len(updates))))
        self.figures = encoding.decode(total)
        self.totals = RoundTotals(self.figures, self.base.layout)
        self.vector = IntegerVector(self.totals, bits, clip_norm)

    def integers(self, index):
        self.totals.check_includes(self.measured[index].figures)
        return SiteIntegers(self.vector, self.measured[index], self.updates[index], self.base)

    def model(self):
        sums = np.zeros(self.vector.layout.nbytes, np.uint8)
        for index in range(len(self.updates)):
            add_vector(sums, self.vector.layout, self.integers(index), 2**20)
        start = start_from(self.base, self.totals.layout, None)
        new = NewModel(self.vector, self.totals, start, None, self.clip_norm)
        new.place_unsent()
        new.place(0, sums)
        return new.result().copy()

    def plain(self):
        terms = [Term(str(index), update, self.weights[index]) for index, update in enumerate(self.updates)]
        return asyncio.run(average(terms, self.base, clip_norm=self.clip_norm)).copy()


def trained(sites, size, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    base = random.normal(0, 0.05, size).astype(dtype)
    return {"w": base}, [{"w": (base + random.normal(0, 0.001, size)).astype(dtype)} for _ in range(sites)]


def true_mean(updates, weights=None):
    return np.average([update["w"].astype(np.float64) for update in updates], axis=0, weights=weights)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


@pytest.mark.parametrize("sites", [3, 50])
@pytest.mark.parametrize("bits", [8, 16, 32, None])
@pytest.mark.parametrize("extreme", [0.7, -0.7])
def test_nothing_wraps_with_all_sites_at_one_extreme(sites, bits, extreme):
    weights = [1 + index / 7 for index in range(sites)]
    summed = Summed({"w": np.zeros(SIZE)}, [{"w": np.full(SIZE, extreme)}] * sites, weights, bits)
    [coded] = summed.vector.blocks
    assert coded.code.bits == (bits or 64)
    rows = [coded.integers_in(summed.integers(index).read(0, coded.length)).astype(object) for index in range(sites)]
    assert 2 ** (coded.code.bits - 4) < np.abs(sum(rows)).max() < 2 ** (coded.code.bits - 1)
    assert np.abs(summed.model()["w"] - extreme).max() <= sites * coded.code.step / sum(weights) + 1e-15


@pytest.mark.parametrize(("sites", "bits"), [(2, 8), (12, 8), (64, 8), (12, 16), (12, 32)])
def test_the_error_is_below_a_step_for_each_site(sites, bits):
    base, updates = trained(sites, SIZE, np.float64)
    weights = list(range(1, sites + 1))
    peaks = sum(w * np.abs(update["w"] - base["w"]).max() for w, update in zip(weights, updates, strict=True))
    step = peaks / (2 ** (bits - 1) - 2 - sites)
    error = np.abs(Summed(base, updates, weights, bits).model()["w"] - true_mean(updates, weights)).max()
    assert step / sum(weights) / 4 < error < sites * step / sum(weights)


def test_more_sites_than_the_bits_allow_are_refused():
    with pytest.raises(Error, match="bits: 8 allows at most 64 sites that train, not 65"):
        Summed(*trained(65, SIZE), bits=8)


@pytest.mark.parametrize("sites", [4, 50])
def test_32_bits_are_as_exact_as_float32(sites):
    base, updates = trained(sites, BLOCK_NUMBERS + 5)
    mean = true_mean(updates)
    assert rms(Summed(base, updates).model()["w"] - mean) < 1.01 * rms(mean.astype(np.float32) - mean)


def test_float64_takes_64_bits_by_default():
    base, updates = trained(3, SIZE, np.float64)
    assert np.abs(Summed(base, updates).model()["w"] - true_mean(updates)).max() < 1e-16


@pytest.mark.parametrize("steps", [0.02, -0.02, 0.5, -3.3])
def test_a_change_of_a_fraction_of_a_step_is_kept_on_average(steps):
    change = np.full(BLOCK_NUMBERS, steps)
    change[0] = 125  # which makes the step 1
    rounded = Summed({"w": np.zeros(change.size)}, [{"w": change}], bits=8).model()["w"][1:]
    assert set(rounded) == {np.floor(steps), np.ceil(steps)}
    assert rounded.mean() == pytest.approx(steps, abs=4 * np.sqrt(steps % 1 * (1 - steps % 1) / change.size))


def test_the_rounding_differs_by_site_by_block_and_with_any_number_of_the_update():
    half = np.tile(np.append(124, np.full(BLOCK_NUMBERS - 1, 0.5)), 2)

    def rounded(last):
        summed = Summed({"w": np.zeros(half.size), "z": np.zeros(1)}, [{"w": half, "z": np.array([last])}] * 2, bits=8)
        return [summed.integers(index).read(4, half.size).reshape(2, -1) for index in (0, 1)]

    (first, second), (of_other_site, _) = rounded(1.0)
    assert np.array_equal(first, rounded(1.0)[0][0])
    for other in (second, of_other_site, rounded(2.0)[0][0]):
        assert 0.2 < np.mean(first != other) < 0.6


def test_what_no_site_changes_does_not_travel_and_keeps_its_bytes():
    shared = np.ones(SIZE, np.float32)
    base = {"rows": np.full(3 * BLOCK_NUMBERS, -0.0, np.float32), "frozen": np.ones(SIZE), "a": shared, "b": shared}
    updates = []
    for site in range(3):
        rows = base["rows"].copy()
        rows[BLOCK_NUMBERS + site] = 1
        moved = np.random.default_rng(site).normal(size=SIZE).astype(np.float32)
        updates.append({"rows": rows, "frozen": base["frozen"], "a": moved, "b": moved})
    summed = Summed(base, updates, bits=8)
    assert summed.vector.layout.nbytes == BLOCK_NUMBERS + SIZE
    model = summed.model()
    assert model["rows"][:BLOCK_NUMBERS].tobytes() == base["rows"][:BLOCK_NUMBERS].tobytes()
    assert np.count_nonzero(model["rows"]) == 3
    assert model["frozen"].tobytes() == base["frozen"].tobytes()
    assert model["a"].tobytes() == model["b"].tobytes() != shared.tobytes()


def test_small_tensors_and_buffers_keep_32_bits():
    sizes = {"bias": 1023, "weight": 1024, "bn.running_var": 4096}
    base = {name: np.zeros(size, np.float32) for name, size in sizes.items()}
    summed = Summed(base, [{name: value + 1 for name, value in base.items()}], bits=8)
    widths = {coded.block.name: coded.code.bits for coded in summed.vector.blocks}
    assert widths == {"bias": 32, "weight": 8, "bn.running_var": 32}


@pytest.mark.parametrize("name", ["bn.running_var", "a variance that is not known as one"])
def test_a_variance_does_not_turn_negative(name):
    variances = [np.append(30, np.full(SIZE, 1e-12 * site)).astype(np.float32) for site in (1, 2, 3)]
    model = Summed({name: np.ones(SIZE + 1, np.float32)}, [{name: value} for value in variances], bits=8).model()
    assert model[name].min() == 0


def test_a_mean_is_negative_if_the_model_was_or_if_one_site_makes_it_so():
    ones = np.ones(2 * BLOCK_NUMBERS, np.float32)
    last_negative = np.append(ones[1:], np.float32(-8))
    base = {"was": last_negative, "made": ones}
    updates = [{"was": 2 * last_negative, "made": last_negative}, {"was": last_negative, "made": ones}]
    model = Summed(base, updates).model()
    assert (model["was"][-1], model["made"][-1]) == (-12, -3.5)


@pytest.mark.parametrize(("dtype", "largest"), [("float16", 65504), ("bfloat16", 3.38e38), ("float32", 3.4028234e38)])
@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_does_not_overflow_at_the_end_of_a_type_s_range(dtype, largest, sign):
    end = np.full(SIZE, sign * largest).astype(numpy_dtype(dtype))
    start = (end.astype(np.float64) * 0.9).astype(end.dtype)
    model = Summed({"w": start}, [{"w": end}] * 3, [0.3, 0.5, 0.7], bits=8).model()["w"]
    assert model.dtype == end.dtype
    assert np.allclose(model.astype(np.float64), sign * largest, rtol=0.01)


@pytest.mark.parametrize("weight", [1, 2**53])
def test_subnormal_changes_survive(weight):
    tiny = (np.arange(SIZE) * 2.0**-149).astype(np.float32)
    model = Summed({"w": np.zeros(SIZE, np.float32)}, [{"w": tiny}] * 3, [weight] * 3).model()
    assert model["w"].tobytes() == tiny.tobytes()


def test_a_change_below_the_exact_sum_s_unit_does_not_wrap():
    model = Summed({"w": np.zeros(SIZE)}, [{"w": np.full(SIZE, 5e-324)}] * 3, [0.1] * 3, bits=8).model()
    assert np.abs(model["w"]).max() < 2.0**-128


@pytest.mark.parametrize(("start", "end"), [(0, 1e38), (-1.7e308, 1.7e308)])
def test_a_change_too_large_for_the_exact_sum_is_refused_by_name(start, end):
    with pytest.raises(TensorError, match=r"the change of tensor 'w', times the site's weight, is 2\^127 / 3 or more"):
        Summed({"w": np.full(3, start, np.float64)}, [{"w": np.full(3, end)}] * 3)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint32", "int32", "int64", "uint64"])
@pytest.mark.parametrize("weights", [[1, 2, 3], [1000, 1000, 6000]])
def test_integers_get_the_nearest_to_their_exact_mean(dtype, weights):
    random = np.random.default_rng(0)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    base, *rows = random.integers(low, high, (4, 200), dtype, endpoint=True)
    base[:2] = low, high
    for row in rows:
        row[:2] = high, low
        if row.itemsize == 8:  # these are exact if the sites are not too far apart
            row[2:] = rows[0][2:] // 2**48 * 2**48 + base[2:] % 2**40 + random.integers(0, 2**20, 198, dtype)
    if base.itemsize == 8:
        base[2:] = base[2:] // 2**48 * 2**48 + base[2:] % 2**40
    model = Summed({"n": base}, [{"n": row} for row in rows], weights, bits=8).model()["n"]
    totals = sum(weight * row.astype(object) for weight, row in zip(weights, rows, strict=True))
    assert model.dtype == dtype
    assert model.tolist() == [round(Fraction(total, sum(weights))) for total in totals]


def test_64_bit_integers_that_differ_widely_are_as_exact_as_float64_and_do_not_wrap():
    rows = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, (4, 200))
    rows[1:3, :50] = 2**63 - 1
    rows[1:3, 50:100] = -(2**63)
    weights = [10**15, 3 * 10**15, 1]
    model = Summed({"n": rows[0]}, [{"n": row} for row in rows[1:]], weights).model()["n"]
    means = sum(weight * row.astype(object) for weight, row in zip(weights, rows[1:], strict=True)) // sum(weights)
    assert np.abs(model.astype(object) - means).max() < 2**14


@pytest.mark.parametrize("start", [np.zeros(BLOCK_NUMBERS, np.int64), np.full(BLOCK_NUMBERS, np.inf)])
def test_inflated_totals_leave_every_site_its_share_of_every_integer(start):
    """If the smaller site's integers became 0 before the larger one's, the sum would show the larger one alone."""
    update = {"n": np.full(start.size, 2**48 + 1, start.dtype)}
    summed = Summed({"n": start}, [update] * 2, [1, 9])
    honest = [summed.integers(index).read(0, 16 * start.size).view("<i8").reshape(2, -1)[:, 0] for index in (0, 1)]
    for row in (0, 1):
        factor = float(honest[1][row])  # so that the larger site's integers are 1
        inflated = {name: summed.figures[name] * factor for name in ("weight", "peaks")}
        summed.vector = IntegerVector(RoundTotals(summed.figures | inflated, summed.base.layout), None)
        smaller = summed.integers(0).read(0, 16 * start.size).view("<i8").reshape(2, -1)[row]
        assert smaller.mean() == pytest.approx(1 / 9, rel=0.05)


def test_a_seed_that_all_sites_set_alike_is_exact_with_any_weights():
    seed = np.array([2**64 - 12345], np.uint64)
    assert Summed({"n": seed // 7}, [{"n": seed}] * 3, [0.1, 1e-12, 7 / 3]).model()["n"] == seed


@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_infinities_stay_unless_a_site_replaces_them(clip_norm):
    inf = np.inf
    base = {"range": np.array([inf, inf, -inf, np.nan, 1], np.float32), "zero": np.array([inf], np.float32)}
    updates = [
        {"range": np.array([2, inf, -inf, np.nan, 2], np.float32), "zero": np.zeros(1, np.float32)},
        {"range": np.array([6, 5, -inf, np.nan, 4], np.float32), "zero": base["zero"]},
    ]
    summed = Summed(base, updates, [1, 3], bits=8, clip_norm=clip_norm)
    np.testing.assert_equal(summed.model(), summed.plain())
    assert summed.model()["range"][:3].tolist() == [5, 5, -inf]


def test_a_site_that_trains_in_a_wider_type_widens_the_model():
    base = {"w": np.ones(3, np.float16), "v": np.ones(3, np.float16)}
    summed = Summed(base, [{"w": np.full(3, 1.0001, np.float32), "v": base["v"] * 3}, base])
    assert {name: value.dtype for name, value in summed.model().items()} == {"w": np.float32, "v": np.float16}
    np.testing.assert_equal(summed.model(), summed.plain())


def test_the_numbers_of_extra_state_are_averaged():
    def model(steps, scale, history):
        return {"w": np.ones(1), "m._extra_state": {"steps": steps, 7: [scale, "x", True], "seen": np.array(history)}}

    summed = Summed(model(1, 1, [0.0, np.inf]), [model(2, 1, [1.0, np.inf]), model(3, 0.5, [2.0, np.inf])])
    np.testing.assert_equal(summed.model(), summed.plain())
    assert summed.model()["m._extra_state"][7] == [0.75, "x", True]
    with pytest.raises(TensorError, match=r"'m\._extra_state' has changed in more than numbers"):
        Summed(model(1, 1, [0.0]), [model(1, 1, [0.0, 1.0])])


def test_each_site_clips_itself_as_an_aggregator_would():
    base, updates = trained(3, SIZE)
    base["bn.running_mean"] = np.zeros(3, np.float32)
    for factor, update in zip((0.1, 1, 100), updates, strict=True):
        update["w"] = base["w"] + factor * (update["w"] - base["w"])
        update["bn.running_mean"] = np.full(3, factor, np.float32)
    summed = Summed(base, updates, [1, 2, 3], bits=32, clip_norm=0.02)
    for name, value in summed.plain().items():
        np.testing.assert_allclose(summed.model()[name], value, rtol=2e-7, atol=1e-10)


@pytest.mark.parametrize("disputed", ["tie", "buffer"])
def test_a_site_clips_by_what_the_round_counts_where_its_own_update_counts_less(disputed):
    zeros = np.zeros(SIZE, np.float32)
    ones = zeros + 1
    base = {"a": zeros, "b": zeros if disputed == "tie" else zeros.copy()}
    buffers = [["b"] * (disputed == "buffer"), []]
    summed = Summed(base, [{"a": ones, "b": ones}, {"a": ones, "b": ones * 1.01}], clip_norm=1, buffers=buffers)
    for name, value in summed.plain().items():
        np.testing.assert_allclose(summed.model()[name], value, rtol=1e-5)


@pytest.mark.parametrize("bits", [8, 32])
def test_the_longest_honest_mean_passes_and_a_site_that_does_not_clip_is_caught(bits):
    base = {"w": np.zeros(SIZE, np.float32)}
    updates = [{"w": np.full(SIZE, 0.3, np.float32)}] * 3
    assert np.linalg.norm(Summed(base, updates, bits=bits, clip_norm=1).model()["w"]) == pytest.approx(1, rel=0.01)
    with pytest.raises(Error, match="longer than clip_norm"):
        Summed(base, updates, bits=bits, clip_norm=1, clipping=[1, 1.2, 1]).model()


@pytest.mark.parametrize("size", [SIZE, 3 * BLOCK_NUMBERS])
def test_honest_sites_pass_where_rounding_is_most_of_the_mean(size, monkeypatch):
    monkeypatch.setattr("ccwf.tensors.fixed_point.vector.MAX_ROUNDING", np.inf)
    change = np.full(size, 0.5 / 110, np.float32)  # half a step, for which the rounding varies most
    change[::BLOCK_NUMBERS] = 1
    summed = Summed({"w": np.zeros(size, np.float32)}, [{"w": change}] * 4, bits=8, clip_norm=1e-3)
    assert np.linalg.norm(summed.model()["w"]) > 1e-3


def test_a_site_cannot_excuse_a_long_mean_by_a_coarse_step():
    summed = Summed({"w": np.zeros(SIZE)}, [{"w": np.full(SIZE, 0.3)}] * 3, bits=8, clip_norm=1, clipping=[1, None, 1])
    summed.totals = RoundTotals(summed.figures | {"peaks": summed.figures["peaks"] * 100}, summed.base.layout)
    summed.vector = IntegerVector(summed.totals, 8)
    with pytest.raises(Error, match="longer than clip_norm"):
        summed.model()


@pytest.mark.parametrize("sites", [12, 64])
@pytest.mark.parametrize("peak", [0.01, 0.03, 0.08, 0.3, 0.99, 1e9])
def test_no_claim_of_large_changes_lets_a_mean_pass_that_is_half_as_long_again_as_clip_norm(sites, peak):
    """The dishonest site makes the peaks that it likes, and then the sum that it likes."""
    base = mark_constants(pack({"w": np.zeros(BLOCK_NUMBERS, np.float32)}))
    figures = no_figures(base.layout) | {"weight": np.array(1.0), "sites": np.array(sites), "peaks": np.array([peak])}
    totals = RoundTotals(figures, base.layout)
    vector = IntegerVector(totals, 8, clip_norm=1)
    [coded] = vector.blocks
    sums = np.zeros(coded.length, np.uint8)
    integer = math.ceil(min(peak, 1) / coded.code.step)
    coded.integers_in(sums)[: int((1.5 / (integer * coded.code.step)) ** 2) + 1] = integer
    new = NewModel(vector, totals, base, None, 1)
    new.place(0, sums)
    with pytest.raises(Error, match="longer than clip_norm"):
        new.result()


@pytest.mark.parametrize(("outlier", "bits"), [(0, 8), (0.3, 16)])
def test_under_clip_norm_a_round_takes_more_bits_only_if_its_rounding_is_coarse(outlier, bits):
    base, updates = trained(12, BLOCK_NUMBERS)
    for update in updates:
        update["w"][0] += outlier
    summed = Summed(base, updates, bits=8, clip_norm=0.1)
    assert [coded.code.bits for coded in summed.vector.blocks] == [bits]
    assert np.linalg.norm(summed.model()["w"] - summed.plain()["w"]) < 0.01


def test_the_figures_do_not_depend_on_whether_a_frozen_part_is_held_apart():
    """Their context does not either, and a repeated round must give it the same input."""
    base = pack({"w": np.ones(3, np.float32), "frozen": np.full(SIZE, -1, np.float32)})
    update, omitted = pack_update({"w": np.zeros(3, np.float32)}, base)
    part = asyncio.run(KnownParts(asyncio.to_thread).cut(base, omitted))
    options = {"weight": 1, "counted": True, "omitted": omitted, "clip_norm": None, "sites": 3}
    apart = measure("a", split_on(update, part), split_on(base, part), **options)
    np.testing.assert_equal(apart, measure("a", update, base, **options))


@pytest.mark.parametrize("name", ["weight", "peaks"])
def test_totals_below_a_site_s_own_figures_are_refused(name):
    summed = Summed(*trained(3, 10))
    summed.totals = RoundTotals(summed.figures | {name: summed.figures[name] / 10}, summed.base.layout)
    with pytest.raises(Error, match="less than this site's own"):
        summed.model()


def test_one_site_cannot_vote_for_all_that_a_tensor_is_a_buffer():
    summed = Summed(*trained(3, 10))
    summed.figures["votes"][0, TensorVote.BUFFER] += 3
    summed.totals = RoundTotals(summed.figures, summed.base.layout)
    summed.totals.check_includes(no_figures(summed.base.layout))  # a site without data cannot tell
    with pytest.raises(Error, match="all call a tensor a buffer, and this site does not"):
        summed.model()


@pytest.mark.parametrize("peaks", [np.array([np.nan]), np.array([-1.0]), np.ones(2), np.ones(1, np.float32)])
def test_malformed_totals_are_refused(peaks):
    summed = Summed(*trained(3, 10))
    with pytest.raises(Error, match="malformed"):
        RoundTotals(summed.figures | {"peaks": peaks}, summed.base.layout)


def test_any_range_of_a_shard_has_the_same_masked_bytes():
    base = {"n": np.zeros(5, np.int64), "b": np.zeros(7, np.float32), "w": np.zeros(SIZE, np.float32)}
    summed = Summed(base, [{name: value + 3 for name, value in base.items()}] * 2, bits=16)
    pad = np.random.default_rng(0).integers(0, 256, summed.vector.layout.nbytes, np.uint8)
    masking = Masking(b"", lambda part, ring, offset: ring.add(part, pad[offset : offset + part.size]))
    [pieces] = deal(summed.vector.layout, 1)
    shard = offered_shard(summed.integers(0), pieces, masking)
    whole = shard.data.tobytes()
    assert whole != offered_shard(summed.integers(0), pieces, None).data.tobytes()
    for offset in range(130):
        for length in (0, 1, 5, 64):
            assert shard.chunk(offset, length).tobytes() == whole[offset : offset + length]
    for length in (3, 50, 1000):
        chunks = [shard.chunk(offset, min(length, len(whole) - offset)) for offset in range(0, len(whole), length)]
        assert np.concatenate(chunks).tobytes() == whole


def test_short_pulls_in_order_encode_each_block_once(monkeypatch):
    summed = Summed(*trained(1, 3 * BLOCK_NUMBERS))
    integers = summed.integers(0)
    read = Mock(wraps=integers.read)
    monkeypatch.setattr(integers, "read", read)
    shard = offered_shard(integers, deal(summed.vector.layout, 1)[0], None)
    for offset in range(0, 700_000, 100_000):
        shard.chunk(offset, 100_000)
    assert [call.args for call in read.call_args_list] == [(c.offset, c.length) for c in summed.vector.blocks]
