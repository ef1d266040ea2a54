from ccwf.job import links
from ccwf.job.files.bundle import extract_bundle, make_bundle
from ccwf.job.load import load_job


def test_the_bundle_is_an_ordinary_job_with_the_hash_that_every_site_knows(tmp_path):
    extract_bundle(links.BUNDLE.data, tmp_path)
    assert type(load_job(tmp_path).workflows[0].controller) is links.CheckLinks
    assert make_bundle(tmp_path).digest == "a51db1f0bfcf57a503407067a257b9804c40163fe7c0acf60d7233550ac98d58"
