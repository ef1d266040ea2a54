import pytest

from ccwf.codec import decode, encode
from ccwf.job.orders import make_order
from ccwf.protocol.order import Order
from ccwf.trust.certificates import Signer


def test_the_order_has_the_jobs_wait_for_sites_and_keeps_its_bytes_on_the_way(job):
    assert job.load().wait_for_sites == 0
    assert job.write("wait_for_sites: 86400").load("job.wait_for_sites=0").wait_for_sites == 0
    order = make_order(job.load(), "0" * 64, {}, ("a", "b"), Signer("admin", "boss"))
    assert order.wait_for_sites == 86400
    assert encode(decode(encode(order), Order)) == encode(order)  # or its id would not be that of the order


@pytest.mark.parametrize("value", ["-1", "1d", "true", "1e10"])
def test_wait_for_sites_is_a_number_of_seconds(job, value):
    (fault,) = job.write(f"wait_for_sites: {value}").faults()
    assert "wait_for_sites" in fault
