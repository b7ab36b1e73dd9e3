"""Who is refused, and what they are told."""

import queue
import shutil
import socket

import grpc
import pytest

from silofit.deploy.authority import Authority, host_name
from silofit_client.runtime import connection
from silofit_common.crypto.kit import Kit
from silofit_common.limits import MAX_MESSAGE_BYTES
from silofit_server.grids.grpc_grid import GrpcGrid
from support.processes import history, rounds_done, wait_until


def expire(kits, folder, hosts=()):
    kit = Kit.load(folder, "server" if hosts else "site")
    Authority(kits).issue(folder, kit.name, kit.key.public_key(), -1, hosts)


def join(address, kit, name="site3", certificate=True, answer=b""):
    """Dial in by hand and answer once. Returns the status that the server ends the stream with, if it does."""
    files = [(kit / each).read_bytes() for each in ("ca.pem", "key.pem", "cert.pem")]
    answers = queue.SimpleQueue()
    with grpc.secure_channel(
        address, grpc.ssl_channel_credentials(*files[: 3 if certificate else 1]), [("grpc.enable_http_proxy", 0)]
    ) as channel:
        metadata = connection.Dial(address, name, None).metadata()
        call = channel.stream_stream("/silofit.Grid/Join")(iter(answers.get, None), metadata=metadata, timeout=120)
        try:
            next(call)
            answers.put(answer)
            next(call)
        except StopIteration:
            return grpc.StatusCode.OK
        except grpc.RpcError as error:
            return error.code()
        finally:
            answers.put(None)
    return None


def test_intruders_are_refused_while_the_run_goes_on(processes, files, cli):
    kits, foreign = processes.provision([path.stem for path in files]), processes.provision(["site3"], folder="foreign")
    server = processes.server("--sites", 4, "--target", "y", "--rounds", 10**6, "--backend", "numpy", kits=kits)
    clients = [processes.client(path, kits=kits) for path in files]
    processes.await_round(1)
    assert "already connected" in processes.client(files[0], "--wait", 1, kits=kits).ends_with(1)
    clients[3].kill()
    server.await_text("'site3' is left out")

    own, address, unavailable = kits / "sites" / "site3", processes.address, grpc.StatusCode.UNAVAILABLE
    assert join(address, own, certificate=False) == unavailable
    shutil.copy(own / "ca.pem", foreign / "sites" / "site3")  # it trusts our server, so that the server must refuse it
    assert join(address, foreign / "sites" / "site3") == unavailable
    shutil.copytree(own, stale := kits / "stale")
    expire(kits, stale)
    assert join(address, stale) == unavailable
    assert join(address, own, answer=bytes(MAX_MESSAGE_BYTES + 1)) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert join(address, own, name="site0", answer=b"\xff not a message") is None
    wait_until(
        lambda: any("malformed" in entry.get("left_out", {}).get("site3", "") for entry in history(processes.out)),
        "the fault",
    )

    live = processes.client(files[3], kits=kits)
    live.await_text("Joined")
    assert cli("provision", "--out", kits, "--revoke", "site3")[0] == 0
    assert "revoked" in live.ends_with(1)
    processes.await_round(rounds_done(processes.out) + 3)
    assert history(processes.out)[-1]["sites"] == ["site0", "site1", "site2"] and server.poll() is None


def test_check_tells_the_causes_apart(processes, files, cli, monkeypatch):
    kits, foreign = processes.provision(["a", "b", "c"]), processes.provision(["a"], folder="foreign")
    port = processes.address.split(":")[1]

    def check(trust, address=processes.address):
        status, out, err = cli(
            "check", files[0], "--server", address, *(("--kit", trust) if trust else ("--insecure",))
        )
        assert "Traceback" not in err and "grpc" not in err.lower()
        return out if status == 0 else err

    assert "Nothing is listening" in check(kits / "sites" / "a")
    cli("provision", "--out", kits, "--revoke", "b")
    expire(kits, kits / "sites" / "c")
    with GrpcGrid(processes.address, Kit.load(kits / "server", "server")):
        assert "would admit this site as 'a'" in check(kits / "sites" / "a")
        assert "another certificate authority" in check(foreign / "sites" / "a")
        assert "names another host than 'localhost'" in check(kits / "sites" / "a", f"localhost:{port}")
        assert "revoked" in check(kits / "sites" / "b")
        assert "expired on" in check(kits / "sites" / "c")
        assert "uses TLS" in check(None)
        assert "the server's kit" in check(kits / "server")
        with monkeypatch.context() as patch:
            patch.setattr(connection, "PROTOCOL", 1)
            assert "incompatible version" in check(kits / "sites" / "a")
        wrong_host = processes.start("client", files[0], "--server", f"localhost:{port}", "--kit", kits / "sites" / "a")
        assert len(wrong_host.ends_with(1).splitlines()) == 1 and "provision --host localhost" in wrong_host.said
    with GrpcGrid(processes.address, None):
        assert "does not use TLS" in check(kits / "sites" / "a")
    good = Kit.load(kits / "server", "server")
    expire(kits, kits / "server", [host_name("127.0.0.1")])
    with GrpcGrid(
        processes.address, Kit(good.folder, good.ca_pem, (good.folder / "cert.pem").read_bytes(), good.key_pem)
    ):
        assert "server at 127.0.0.1" in (said := check(kits / "sites" / "a")) and "has expired" in said


def test_a_name_that_is_not_found_is_told_apart(monkeypatch):
    def no_such_name(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    assert "was not found" in connection.diagnose("fl.invalid:7443", None).text


@pytest.mark.parametrize(
    "command",
    [
        ("server", "--listen", "127.0.0.1:0", "--sites", 1, "--target", "y"),
        ("client", "x.csv", "--server", "127.0.0.1:0"),
    ],
)
def test_plain_text_must_be_asked_for(cli, command):
    status, _, err = cli(*command)
    assert status == 2 and "--insecure" in err
