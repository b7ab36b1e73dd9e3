"""An HTTP proxy, through which a connection is tunnelled by CONNECT. No message ever holds its password."""

import base64
import os
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

from silofit_common.errors import InputError


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, url: str) -> Self:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme != "http" or not parts.hostname or parts.path.strip("/") or parts.query or parts.fragment:
                raise ValueError
            port = parts.port or 80
        except ValueError:
            raise InputError(
                "--proxy looks like http://proxy.example.org:3128, or http://USER:PASSWORD@proxy.example.org:3128. In "
                "a password, write / as %2F, ? as %3F, # as %23 and % as %25."
            ) from None
        if parts.username is None:
            return cls(parts.hostname, port)
        login = base64.b64encode(f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()).decode()
        return cls(parts.hostname, port, {"Proxy-Authorization": f"Basic {login}"})

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def hint_about_a_proxy() -> str:
    """For a connection that was tried directly, and failed."""
    for name in ("https_proxy", "HTTPS_PROXY"):
        if os.environ.get(name):
            return (
                f' {name} is set here, and silofit does not use it by itself. To go through it, add --proxy "${name}".'
            )
    return ""
