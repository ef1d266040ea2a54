from typing import Annotated, Literal

import pytest
from msgspec import Meta

from ccwf.config.arguments import convert

COUNT = Annotated[int, Meta(ge=1, le=9, description="wrapped in metadata")]


@pytest.mark.parametrize(
    ("value", "hint", "complaint"),
    [
        (0, COUNT, "must be at least 1, not 0."),
        (10, COUNT | None, "must be at most 9, not 10."),
        (1, Annotated[float, Meta(gt=0, lt=1)], "must be less than 1, not 1."),
        (0.5, COUNT, "must be a whole number, not 0.5."),
        (True, float | None, "must be a number or null, not True."),
        ({}, int | list[str], "must be a whole number or a list, not {}."),
        ("mean", Literal["max", "median"], "must be 'max' or 'median', not 'mean'. Did you mean 'median'?"),
        ("x", Literal["all"] | list[str], "must be a list or 'all', not 'x'."),
        (True, Literal[1, 8], "must be 1 or 8, not True."),
        (["train", "x"], list[Literal["train", "evaluate"]], "must be 'evaluate' or 'train', not 'x'."),
        (float("inf"), float, "must be a finite number, not inf."),
    ],
)
def test_a_value_that_does_not_fit_is_told_what_is_expected(value, hint, complaint):
    with pytest.raises(ValueError) as raised:
        convert(value, hint)
    assert str(raised.value) == complaint


def test_a_rarer_cause_is_given_in_msgspecs_words():
    with pytest.raises(ValueError, match=r"cannot be \[1\]: .*\[0\]"):
        convert([1], list[str])
