"""A job's own certificate authority, which issues and revokes kits."""

import datetime
import json
import os
import secrets
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedctl import Problem, SpecError, suggestion
from fedctl_plugins.network.kits import (
    ADMITTED,
    AUTHORITY,
    CERTIFICATE,
    FORMAT_VERSION,
    KEY,
    MANIFEST,
    SERVER_NAME,
    Admissions,
    serial_of,
)

AUTHORITY_KEY, SERVER = "authority.key", "server"
_LIFETIME_DAYS = 3650  # of the authority and the server
_CLOCK_SKEW = datetime.timedelta(days=1)
_PEM = serialization.Encoding.PEM


class Authority:
    """Its key lies beside the kits and in none of them, so a server that is broken into cannot issue any."""

    def __init__(self, folder: Path, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
        self._folder, self._key, self._certificate = folder, key, certificate

    @classmethod
    def create(cls, folder: Path, names: Sequence[str], days: int) -> Self:
        _check_names(names)
        if folder.exists() and any(folder.iterdir()):
            raise SpecError(f"{folder} is not empty, and kits are never overwritten; --site issues one more")
        key, name = ec.generate_private_key(ec.SECP256R1()), _subject(f"fedctl job {secrets.token_hex(8)}")
        draft = _draft(name, key, _LIFETIME_DAYS, is_authority=True).issuer_name(name)
        self = cls(folder, key, draft.sign(key, hashes.SHA256()))
        folder.mkdir(parents=True, exist_ok=True)
        _write_private(folder / AUTHORITY_KEY, _pem(key))
        self._write_kit(folder / SERVER, SERVER_NAME, _LIFETIME_DAYS)
        self._admit({name: self._write_kit(self._kit_of(name), name, days) for name in names})
        return self

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            key = serialization.load_pem_private_key((folder / AUTHORITY_KEY).read_bytes(), None)
            certificate = x509.load_pem_x509_certificate((folder / SERVER / AUTHORITY).read_bytes())
        except (OSError, ValueError) as error:
            raise SpecError(f"{folder} is not a folder that `fedctl provision` wrote: {error}") from None
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return cls(folder, key, certificate)

    def issue(self, name: str, days: int) -> Path:
        _check_names([name])
        serials = Admissions(self._folder / SERVER).serials
        self._admit({**serials, name: self._write_kit(self._kit_of(name), name, days)})
        return self._kit_of(name)

    def revoke(self, name: str) -> Path:
        """Returns the file that the server must see."""
        admissions = Admissions(self._folder / SERVER)
        if admissions.serials.pop(name, None) is None:
            raise SpecError(f"{name!r} has no valid kit{suggestion(name, admissions.serials)}")
        self._admit(admissions.serials)
        return admissions.path

    def _kit_of(self, name: str) -> Path:
        return self._folder / "".join(c if c.isalnum() else urllib.parse.quote(c, safe=" ") for c in name)

    def _admit(self, serials: dict[str, str]) -> None:
        _write_private(self._folder / SERVER / ADMITTED, json.dumps(serials, indent=2).encode())

    def _write_kit(self, kit: Path, name: str, days: int) -> str:
        key, serves = ec.generate_private_key(ec.SECP256R1()), name == SERVER_NAME
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if serves else ExtendedKeyUsageOID.CLIENT_AUTH
        draft = _draft(_subject(name), key, days, is_authority=False).issuer_name(self._certificate.subject)
        draft = draft.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        if serves:
            draft = draft.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        certificate = draft.sign(self._key, hashes.SHA256())
        kit.mkdir(mode=0o700, exist_ok=True)
        _write_private(kit / MANIFEST, json.dumps({"format_version": FORMAT_VERSION}).encode())
        _write_private(kit / KEY, _pem(key))
        _write_private(kit / CERTIFICATE, certificate.public_bytes(_PEM))
        _write_private(kit / AUTHORITY, self._certificate.public_bytes(_PEM))
        return serial_of(certificate)


def _check_names(names: Sequence[str]) -> None:
    reserved = (SERVER, SERVER_NAME, AUTHORITY_KEY, ".", "..")
    rule = f"a site's name is none of {', '.join(map(repr, reserved))}"
    if unfit := [name for name in names if name.lower() in reserved]:
        raise SpecError(Problem("clients.names", f"cannot issue a kit to {name!r}: {rule}") for name in unfit)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _draft(name: x509.Name, key: ec.EllipticCurvePrivateKey, days: int, is_authority: bool) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + datetime.timedelta(days=days),
    ).add_extension(x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None), critical=True)


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _write_private(path: Path, content: bytes) -> None:
    """Never readable by others, and never seen half written."""
    partial = path.with_name(f".{path.name}.partial")
    with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
    partial.replace(path)
