"""A kit: the folder with which a server or a site proves who it is."""

import datetime
import json
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedctl import SpecError

AUTHORITY, CERTIFICATE, KEY, ADMITTED = "authority.crt", "certificate.crt", "private.key", "sites.json"
MANIFEST, FORMAT_VERSION = "kit.json", 1
# Only the server's certificate has this name, under an authority of the job's own. So it may move to any host.
SERVER_NAME = "server.fedctl.invalid"


def name_in(certificate: x509.Certificate) -> str:
    return str(certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value)


def serial_of(certificate: x509.Certificate) -> str:
    return f"{certificate.serial_number:x}"


class Kit:
    """Raises SpecError for a folder that is not a whole, valid kit of the wanted kind."""

    def __init__(self, folder: Path, for_server: bool) -> None:
        self.folder = folder
        version, damaged = FORMAT_VERSION, f"the kit {folder} is damaged; copy it again"
        try:
            version = json.loads((folder / MANIFEST).read_bytes())["format_version"]
            self.authority, self.certificate, self.key = (
                (folder / name).read_bytes() for name in (AUTHORITY, CERTIFICATE, KEY)
            )
            certificate = x509.load_pem_x509_certificate(self.certificate)
            x509.load_pem_x509_certificate(self.authority)
            matches = load_pem_private_key(self.key, None).public_key() == certificate.public_key()
            fault = None if matches else damaged
        except OSError as error:
            fault = f"cannot read {error.filename}: {error.strerror}. Kits are written by `fedctl provision`"
        except (ValueError, TypeError, KeyError):
            fault = damaged
        if version != FORMAT_VERSION:
            fault = f"the kit {folder} has format {version!r}, and this fedctl reads {FORMAT_VERSION}: upgrade it"
        if fault:
            raise SpecError(fault)
        self.name = name_in(certificate)
        if (self.name == SERVER_NAME) != for_server:
            raise SpecError(f"{folder} is not {'the server' if for_server else 'a site'}'s kit")
        if certificate.not_valid_after_utc < datetime.datetime.now(datetime.UTC):
            raise SpecError(f"the kit {folder} expired on {certificate.not_valid_after_utc:%Y-%m-%d}")


class Admissions:
    """The serial number of each site's one valid certificate. It follows the file, so revoking needs no restart."""

    def __init__(self, server_kit: Path) -> None:
        self.path = server_kit / ADMITTED
        try:
            self.serials = self._read()
        except (OSError, ValueError, TypeError) as error:
            raise SpecError(f"cannot read {self.path}: {error}") from None

    def _read(self) -> dict[str, str]:
        return dict(json.loads(self.path.read_bytes()))

    def refresh(self) -> None:
        try:
            self.serials = self._read()
        except (OSError, ValueError, TypeError):
            return  # it is being copied over, and the last whole list stands
