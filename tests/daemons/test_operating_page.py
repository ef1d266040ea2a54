"""The alert rules and the systemd unit of docs/how-to/operating.md, in the hands of the programs that read them."""

import shutil

import pytest
import yaml

from tests.daemons.scraping import from_the_page, needs_prometheus
from tests.end_to_end.harness import CCWF, run

HUB = 'job="ccwf", instance="hub:9101"'
NORTH = 'job="ccwf", instance="north:9101"'
JOB = f'{HUB}, job_id="1f", job_name="hearts"'
# Each series has a value for each minute. All are well in the first ten, with the mishaps that mend by themselves.
HEALTHY = {
    f"up{{{HUB}}}": "1 1 0 0 1x300",
    'up{job="other", instance="x:9100"}': "0x300",
    f'ccwf_site_connected{{{HUB}, site="north"}}': "1 0x5 1x300",
    f"ccwf_server_connected{{{NORTH}}}": "1 0x5 1x300",
    f"ccwf_job_seconds_since_commit{{{JOB}}}": "0+60x100 0+60x100 0+60x100",
    f'ccwf_job_state{{{JOB}, state="running"}}': "1x300",
    f'ccwf_job_state{{{HUB}, job_id="2f", job_name="next", state="queued"}}': "1x300",
    f"ccwf_disk_free_bytes{{{NORTH}}}": "5e10 1e9 1e9 5e10x300",
    f'ccwf_certificate_days_left{{{HUB}, kind="site", holder="north"}}': "15x300",
}
# The alert, the series that goes wrong, its values, and the minutes at which it does not fire yet, and fires.
FAULTS = [
    ("CcwfJobStalled", f"ccwf_job_seconds_since_commit{{{JOB}}}", "0+60x200 0x100", 119, 122),
    ("CcwfJobFailed", f'ccwf_job_state{{{JOB}, state="failed"}}', "_x20 1x180 stale", 19, 21),
    ("CcwfDaemonDown", f"up{{{HUB}}}", "1x19 0x180 1x100", 24, 26),
    ("CcwfSiteAway", f'ccwf_site_connected{{{HUB}, site="north"}}', "1x19 0x180 1x100", 34, 36),
    ("CcwfSiteAway", f"ccwf_server_connected{{{NORTH}}}", "1x19 0x180 1x100", 34, 36),
    ("CcwfDiskFull", f"ccwf_disk_free_bytes{{{NORTH}}}", "5e10x19 1e9x180 5e10x100", 29, 31),
    (
        "CcwfCertificateExpires",
        f'ccwf_certificate_days_left{{{HUB}, kind="site", holder="north"}}',
        "14.1x19 13.9x180 700x100",
        19,
        21,
    ),
]


def story(series, firing_by_minute):
    """A test for promtool: at each of these minutes, exactly that alert fires, or none."""
    checks = [
        {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
        }
        for minute, alert in firing_by_minute.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}


@needs_prometheus
def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    rules = from_the_page("ccwf-rules.yml")
    alerts = {rule["alert"] for group in yaml.safe_load(rules)["groups"] for rule in group["rules"]}
    assert alerts == {fault[0] for fault in FAULTS}
    stories = [story(HEALTHY, dict.fromkeys(range(300)))]
    for alert, series, values, before, after in FAULTS:
        stories.append(story(HEALTHY | {series: values}, {before: None, after: alert, 199: alert, 210: None}))
    (tmp_path / "rules.yml").write_text(rules)
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": ["rules.yml"], "tests": stories}))
    run("check", "rules", "rules.yml", program="promtool", cwd=tmp_path)
    run("test", "rules", "tests.yml", program="promtool", cwd=tmp_path)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / "ccwf-site.service"
    unit.write_text(from_the_page(unit.name).replace("/opt/ccwf/bin/ccwf", str(CCWF)))
    verdict = run("verify", "--man=no", unit, program="systemd-analyze")
    assert unit.name not in verdict.out + verdict.err  # it only warns of a key that it does not know
