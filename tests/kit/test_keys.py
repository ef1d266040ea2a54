import shutil

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from ccwf import ConfigError
from ccwf.kit.keys import PrivateKeys, keygen, read_request
from ccwf.kit.kit import open_kit
from ccwf.trust.certificates import new_key, subject


@pytest.fixture
def own(tmp_path):
    keygen("c", tmp_path / "own")
    return tmp_path / "own"


def test_keys_made_by_their_owner_never_reach_the_provisioner(hearts, own):
    hearts.add("{name: c, type: site, request: own/c.csr}")
    hearts.provision()
    assert not (hearts.out / "c/keys.json").exists()
    with pytest.raises(ConfigError, match=r"no private keys.*ccwf keygen"):
        hearts.open("c")
    with pytest.raises(ConfigError, match=r"keys but no kit\.json"):
        open_kit(own, "site")
    shutil.copytree(hearts.out / "c", own, dirs_exist_ok=True)
    assert hearts.roster().by_key(open_kit(own, "site").identity.curve.public).name == "c"


def test_keys_are_never_overwritten(own):
    before = PrivateKeys.load(own).public()
    with pytest.raises(ConfigError, match="never overwritten"):
        keygen("c", own)
    assert PrivateKeys.load(own).public() == read_request(own / "c.csr", "c") == before


def test_a_name_cannot_lead_out_of_the_folder(tmp_path):
    with pytest.raises(ConfigError):
        keygen("../c", tmp_path / "own")
    assert not list(tmp_path.iterdir())


def test_a_request_must_be_unaltered_and_in_the_participants_name(own):
    path = own / "c.csr"
    with pytest.raises(ConfigError, match="request of 'c', not of 'd'"):
        read_request(path, "d")
    der = x509.load_pem_x509_csr(path.read_bytes()).public_bytes(Encoding.DER)
    altered = der.replace(PrivateKeys.load(own).curve.public, bytes(32))
    path.write_bytes(x509.load_der_x509_csr(altered).public_bytes(Encoding.PEM))
    with pytest.raises(ConfigError, match="signature"):
        read_request(path, "c")
    with pytest.raises(ConfigError, match="not a signing request"):
        read_request(own / "keys.json", "c")


def test_a_request_cannot_claim_another_participants_connection_key(hearts, own):
    (extension,) = x509.load_pem_x509_csr((own / "c.csr").read_bytes()).extensions
    claimed = extension.value.value[:-32] + hearts.open("a").identity.curve.public
    builder = x509.CertificateSigningRequestBuilder(subject("c"))
    request = builder.add_extension(x509.UnrecognizedExtension(extension.oid, claimed), critical=False)
    (own / "c.csr").write_bytes(request.sign(new_key(), hashes.SHA256()).public_bytes(Encoding.PEM))
    hearts.add("{name: c, type: site, request: own/c.csr}")
    with pytest.raises(ConfigError, match="same key as a"):
        hearts.provision()


def test_a_request_takes_the_place_of_earlier_keys_only_with_replace(hearts, tmp_path):
    keygen("a", tmp_path / "own")
    hearts.edit("name: a,", "name: a, request: own/a.csr,")
    with pytest.raises(ConfigError, match="--replace a"):
        hearts.provision()
    hearts.provision(replace=["a"])
    shutil.copytree(hearts.out / "a", tmp_path / "own", dirs_exist_ok=True)
    assert hearts.roster().by_key(open_kit(tmp_path / "own", "site").identity.curve.public)
    with pytest.raises(ConfigError, match="Ask for a new one"):
        hearts.provision(replace=["a"])
