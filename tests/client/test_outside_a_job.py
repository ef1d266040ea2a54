import pytest

import ccwf
import ccwf.client as flare


def test_init_says_how_to_run_the_script():
    with pytest.raises(ccwf.Error, match=r"script: train\.py.*ccwf simulate"):
        flare.init()


def test_a_model_is_whole_unless_it_says_otherwise():
    assert flare.FLModel(params={}).params_type is flare.ParamsType.FULL
    assert flare.FLModel(params_type="DIFF", params={}).params_type is flare.ParamsType.DIFF
    assert (flare.FLModel(meta=None).meta, flare.FLModel().params_type) == ({}, None)
    with pytest.raises(ValueError, match="PART"):
        flare.FLModel(params_type="PART")
