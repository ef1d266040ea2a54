"""`ccwf.client.table`, in a script and in a command."""

import numpy as np

from ccwf.tables.settings import TableSettings
from ccwf.tables.site import INVENTED, SiteTables
from tests.executors.conftest import only_script

SUM_OF_DOSES = """
    import pandas as pd
    doses = flare.table("{data}/{site}.csv", invent=lambda: pd.DataFrame({"dose": [7.0]}))["dose"]
    flare.send(flare.FLModel(params={"w": flare.receive().params["w"] + doses.sum()}))
"""


def test_a_table_is_read_with_the_sites_settings_and_compared_with_the_others(site, tmp_path):
    (tmp_path / "bern.csv").write_text("id;dose\na;0,5\nb;2\n")
    shapes = []
    site.ctx.data = tmp_path
    site.ctx._tables = SiteTables(settings=TableSettings(decimal=","))
    site.ctx._on_table = shapes.append
    site.load(SUM_OF_DOSES)
    assert site.run({"w": np.zeros(1)}).weights["w"] == 2.5
    assert [(shape.site, len(shape.columns), shape.names) for shape in shapes] == [("bern", 2, ())]
    assert site.warnings == []


@only_script
def test_a_simulation_without_data_is_warned_of_its_invented_rows(site):
    site.load(SUM_OF_DOSES)
    assert site.run({"w": np.zeros(1)}).weights["w"] == 7
    assert site.warnings == [INVENTED]


@only_script
def test_a_deployed_site_invents_nothing(site):
    site.ctx._tables = SiteTables(deployed=True)
    site.load(SUM_OF_DOSES)
    assert "this site has no data path" in site.failure({"w": np.zeros(1)})
