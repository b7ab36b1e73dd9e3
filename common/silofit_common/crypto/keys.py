"""Signed X25519 key shares, and what is derived from an agreed secret."""

import os
from collections.abc import Iterable
from functools import lru_cache

from Crypto.Protocol.SecretSharing import Shamir
from cryptography import x509
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding

from silofit_common.crypto.kit import Kit, common_name, is_current, role_of
from silofit_common.limits import MAX_LANES
from silofit_common.statistics.masking import NEIGHBOURS, KeyShare

SEED_BYTES = 16
_ECDSA = ec.ECDSA(hashes.SHA256())


def new_pair() -> tuple[bytes, bytes]:
    """Return a private and a public X25519 key."""
    private = X25519PrivateKey.generate()
    return private.private_bytes_raw(), private.public_key().public_bytes_raw()


def _signed(run: bytes, public: bytes) -> bytes:
    return b"silofit key share 2\0" + _framed([run, public])


def _framed(pieces: Iterable[bytes]) -> bytes:
    return b"".join([len(piece).to_bytes(4) + piece for piece in pieces])


def key_share(public: bytes, run: bytes, kit: Kit | None) -> KeyShare:
    """Return the public key, signed for this run alone."""
    share = KeyShare(public=public)
    if kit is None:
        return share
    signature = kit.key.sign(_signed(run, public), _ECDSA)
    return share.but(signature=signature, certificate=kit.certificate.public_bytes(Encoding.DER))


@lru_cache(maxsize=NEIGHBOURS * MAX_LANES)
def _signer(signed: bytes, signature: bytes, der: bytes, ca_pem: bytes) -> tuple[str, x509.Certificate]:
    certificate = x509.load_der_x509_certificate(der)
    certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(ca_pem))
    public = certificate.public_key()
    if role_of(certificate) != "site" or not isinstance(public, ec.EllipticCurvePublicKey):
        raise ValueError("not a site's certificate")
    public.verify(signature, signed, _ECDSA)
    return common_name(certificate), certificate


def is_signed_by(name: str, share: KeyShare, run: bytes, kit: Kit) -> bool:
    """Return whether the site of this name, in the kit's federation, signed the share's key."""
    try:
        signer, certificate = _signer(_signed(run, share.public), share.signature, share.certificate, kit.ca_pem)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return signer == name and is_current(certificate)


@lru_cache(maxsize=4096)
def agree(private: bytes, public: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).exchange(X25519PublicKey.from_public_bytes(public))


def derive(secret: bytes, *labels: str | int | bytes) -> bytes:
    """Return a key for one purpose."""
    info = _framed([label if isinstance(label, bytes) else str(label).encode() for label in labels])
    return HKDF(hashes.SHA256(), 32, salt=None, info=info).derive(secret)


def stream(key: bytes, length: int) -> bytes:
    """Return the bytes of a mask. Each key makes one mask, so the nonce is fixed."""
    return Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor().update(bytes(length))


def seal(key: bytes, secret: bytes, sender: str = "") -> bytes:
    nonce = os.urandom(12)
    return nonce + ChaCha20Poly1305(key).encrypt(nonce, secret, sender.encode())


def unseal(key: bytes, sealed: bytes, sender: str = "") -> bytes:
    try:
        return ChaCha20Poly1305(key).decrypt(sealed[:12], sealed[12:], sender.encode())
    except InvalidTag:
        raise ValueError("the sealed secret was altered or is for somebody else") from None


def split_seed(seed: bytes, needed: int, holders: int) -> list[bytes]:
    return [bytes([index]) + share for index, share in Shamir.split(needed, holders, seed, False)]


def join_seed(shares: list[bytes]) -> bytes:
    return Shamir.combine([(share[0], share[1:]) for share in shares], False)
