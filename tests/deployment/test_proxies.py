"""What a site is told when something stands between it and the server."""

import subprocess

from support.consortium import Consortium
from support.middlemen import PASSWORD, start_nginx, start_tinyproxy
from support.processes import free_address


def test_a_proxys_refusals_are_named_and_its_password_is_never_shown(processes, files, cli, monkeypatch):
    consortium = Consortium(processes, files[:1])
    check = "check", "--server", "--kit", consortium.kits / "sites" / "site0"
    start_tinyproxy(processes, proxy := free_address())
    start_tinyproxy(processes, strict := free_address(), more="ConnectPort 443")
    monkeypatch.setenv("https_proxy", f"http://ward:{PASSWORD}@{proxy}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    said = [cli(*check)[2], cli(*check, "--proxy", f"http://ward:{PASSWORD}@{proxy}")[2]]
    consortium.server()
    urls = f"ward:{PASSWORD}@{proxy}", proxy, f"ward:{PASSWORD}@x@{proxy}", f"ward:{PASSWORD}@{strict}"
    urls += f"ward:{PASSWORD}@{free_address()}", f"ward:{PASSWORD}/@{proxy}"
    said += ["".join(cli(*check, "--proxy", f"http://{url}")[1:]) for url in urls]
    expected = (
        "https_proxy is set",
        "cannot reach",
        "through the proxy",
        "Set SILOFIT_PROXY",
        "Check them",
        "forbids a tunnel",
    )
    for text, words in zip(said, (*expected, "does not answer", "%2F"), strict=True):
        assert words in text and PASSWORD not in text


def test_a_proxy_that_ends_tls_is_named(processes, files, tmp_path):
    consortium = Consortium(processes, files[:1])
    key, certificate = tmp_path / "inspection.key", tmp_path / "inspection.pem"
    made = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=Ward Firewall"]
    subprocess.run(["openssl", *made, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    keys = f"ssl_certificate {certificate}; ssl_certificate_key {key};"
    start_nginx(processes, f"stream {{ server {{ listen {processes.address} ssl; {keys} return ''; }} }}")
    said = consortium.site("site0").ends_with(1)
    assert "ends TLS" in said and "Ward Firewall" in said
