import pytest

from ccwf import ConfigError
from ccwf.kit.files import store
from ccwf.kit.roster import Member, Membership, Roster, RosterFile


def test_a_fixed_roster_finds_members_by_name_and_key():
    member = Member("a", "site", "", "", b"key", 0.0)
    roster = Roster([member])
    assert (roster.members(), roster.by_key(b"key"), roster.by_key(b"other")) == ({"a": member}, member, None)


@pytest.mark.parametrize("fault", ["damaged", "missing", "foreign", "signed by the server", "older"])
def test_a_bad_file_is_logged_once_and_the_last_good_one_stays(hearts, other, caplog, fault):
    path = hearts.out / "hub/roster.json"
    roster = hearts.roster()
    contents = {"damaged": b"{", "older": path.read_bytes(), "foreign": (other.out / "hub/roster.json").read_bytes()}
    hearts.add("{name: c, type: site}")
    hearts.provision()
    good = roster.members()
    if fault == "missing":
        path.unlink()
    elif fault == "signed by the server":
        store(path, RosterFile(hearts.open("hub", "server").identity.sign(Membership(2**40, ()))))
    else:
        path.write_bytes(contents[fault])
    assert roster.members() is good and roster.by_key(good["c"].curve)
    assert [record.name for record in caplog.records] == ["ccwf.engine"]
    hearts.add("{name: d, type: site}")
    hearts.provision()
    assert "d" in roster.members()


def test_a_server_does_not_start_without_a_good_roster(hearts):
    (hearts.out / "hub/roster.json").unlink()
    with pytest.raises(ConfigError, match=r"roster\.json"):
        hearts.roster()
