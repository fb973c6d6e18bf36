"""The server's certificate and its private key."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ..errors import BundleError


@dataclass(frozen=True)
class Tls:
    """PEM files. They are tried at once, since uvicorn would read them only after the model has loaded."""

    certificate: Path
    key: Path | None = None  # None: it is in the certificate's file

    def __post_init__(self) -> None:
        for path in filter(None, (self.certificate, self.key)):
            try:
                path.open("rb").close()
            except OSError as error:
                raise BundleError(f"{path}: {error.strerror}; check the path") from error
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                self.certificate, self.key, self._encrypted
            )
        except ssl.SSLError as error:
            raise BundleError(
                f"{self.certificate}: it is no certificate whose key is in {self.key or 'the same file'}"
                f" ({error.reason or 'not PEM'}); give --tls-cert and --tls-key a matching pair of PEM files"
            ) from error

    def _encrypted(self) -> NoReturn:
        raise BundleError(
            f"{self.key or self.certificate}: the key has a password; remove it with openssl pkey"
        )
