"""Makes a cluster's own authority and a certificate for each role."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import get_args

from jfmerge.cluster.tls import AUTHORITY, Role, files_of
from jfmerge.errors import InputError, ResourceError

_VALID_FOR = timedelta(days=5 * 365)


def make_certificates(folder: Path) -> datetime:
    """Returns when they expire. The authority's key is never written, so nobody can add one."""
    now = datetime.now(UTC)
    # A day early, for machines whose clocks are behind.
    files = _issue(now - timedelta(days=1), now + _VALID_FOR)
    written: list[Path] = []
    try:
        folder.mkdir(0o755, parents=True, exist_ok=True)
        for name, content in files.items():
            mode = 0o600 if name.endswith(".key") else 0o644
            descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            written.append(folder / name)
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
    except OSError as error:
        for path in written:
            path.unlink()
        if isinstance(error, FileExistsError):
            raise InputError(
                f"{error.filename} exists and is never overwritten; name a new folder"
            ) from error
        raise InputError(f"{folder}: cannot write certificates: {error.strerror}") from error
    return now + _VALID_FOR


def _issue(start: datetime, end: datetime) -> dict[str, bytes]:
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
        from cryptography.x509.oid import ExtendedKeyUsageOID
    except ImportError as error:
        raise ResourceError(f"certificates need the package cryptography: {error}") from error

    pem = serialization.Encoding.PEM
    signer = ec.generate_private_key(ec.SECP256R1())
    # Each authority has its own name, so that a stranger's is reported as unknown.
    issuer = x509.Name.from_rfc4514_string(f"CN=jfmerge authority {os.urandom(4).hex()}")

    def draft(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), start, end
        )
        is_authority = key is signer
        limits = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
        # Strict verification, after RFC 5280, asks for the usage and for both identifiers.
        usage = x509.KeyUsage(
            digital_signature=not is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=is_authority,
            crl_sign=is_authority,
            encipher_only=False,
            decipher_only=False,
        )
        own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
        return (
            builder.add_extension(limits, critical=True)
            .add_extension(usage, critical=True)
            .add_extension(own_id, critical=False)
            .add_extension(issuer_id, critical=False)
        )

    files = {AUTHORITY: draft(issuer, signer).sign(signer, hashes.SHA256()).public_bytes(pem)}
    for role in get_args(Role):
        key = ec.generate_private_key(ec.SECP256R1())
        # Dask checks no host names. This keeps a client from posing as the scheduler.
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if role != "client":
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
        certificate = (
            draft(x509.Name.from_rfc4514_string(f"CN=jfmerge {role}"), key)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .sign(signer, hashes.SHA256())
        )
        certificate_name, key_name = files_of(role)
        files[certificate_name] = certificate.public_bytes(pem)
        files[key_name] = key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    return files
