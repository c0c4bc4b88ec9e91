"""Users keep their kits for years. These are written from the layout in docs/network.md, with none of fedctl's code."""

import datetime
import json
import shutil

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from network_kit import Testbed, counting_job

import fedctl
from fedctl_plugins.network.commands import provision
from fedctl_plugins.network.kits import Kit

PEM = serialization.Encoding.PEM


def write_format_1(kits):
    def certify(name, key, extension):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("authority", name))
        draft = x509.CertificateBuilder(issuer, subject, key.public_key(), 0xABC, now - day, now + day)
        return draft.add_extension(extension, critical=False).sign(signer, hashes.SHA256()).public_bytes(PEM)

    def text_of(key):
        return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())

    signer = ec.generate_private_key(ec.SECP256R1())
    authority = certify("authority", signer, x509.BasicConstraints(ca=True, path_length=0))
    for folder, name in {"server": "server.fedctl.invalid", "site-1": "site-1"}.items():
        key, kit = ec.generate_private_key(ec.SECP256R1()), kits / folder
        kit.mkdir(parents=True)
        (kit / "kit.json").write_text('{"format_version": 1}')
        (kit / "authority.crt").write_bytes(authority)
        (kit / "private.key").write_bytes(text_of(key))
        (kit / "certificate.crt").write_bytes(certify(name, key, x509.SubjectAlternativeName([x509.DNSName(name)])))
    (kits / "server" / "sites.json").write_text(json.dumps({"site-1": "abc"}))
    (kits / "authority.key").write_bytes(text_of(signer))


def test_kits_of_format_1_serve_a_job_and_issue_another():
    with Testbed(counting_job(rounds=1)) as testbed:
        shutil.rmtree(testbed.kits)
        write_format_1(testbed.kits)
        provision(testbed.job, site="site-2")
        assert testbed.finish().model.params["w"].item() == 1.5


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("kit.json", '{"format_version": 2}', "has format 2, and this fedctl reads 1: upgrade"),
        ("kit.json", "[]", "is damaged"),
        ("private.key", "", "is damaged"),
        ("certificate.crt", "-----BEGIN CERTIFICATE-----", "is damaged"),
    ],
)
def test_a_newer_or_damaged_kit_is_refused(tmp_path, file, content, message):
    write_format_1(tmp_path)
    (tmp_path / "site-1" / file).write_text(content)
    with pytest.raises(fedctl.SpecError, match=message):
        Kit(tmp_path / "site-1", for_server=False)
