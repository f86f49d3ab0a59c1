"""The examples that are whole services: the blob store and HTTP, between processes, NICs and Soft-RoCE."""

import random

import pytest

from harness import pair
from harness.namespace import both_links

SIZES = {"empty": 0, "small": 100, "large": 300_001}


def make_blobs(directory):
    directory.chmod(0o1777)
    for name, size in SIZES.items():
        (directory / name).write_bytes(random.Random(size).randbytes(size))


def store_and_fetch(store, address):
    names = " ".join(SIZES)
    return f"""
        {store} put {address} {names}
        {store} get {address} {names} >fetched
        cat {names} | cmp - fetched
        {store} stop {address}"""


@pytest.fixture
def in_a_run(host, built):
    """Runs a script under `ferroce run`, while a blob store serves on every address."""

    def run(script, *options):
        make_blobs(host.directory)
        script = f"""
            PATH={built.ferroce.parent}:{built.example("blob_store").parent}:$PATH
            mkfifo lines; blob_store serve 0.0.0.0:7471 >lines & server=$!; read listening <lines
            {script}
            wait $server"""
        env = {"HOME": "/nonexistent", "TMPDIR": str(host.directory)}
        return host.run(built.ferroce, "run", "--link", host.link, *options, "--", "sh", "-ec", script, env=env)

    return run


@pytest.mark.parametrize("options", [["--strict"], ["--fault", "loss=2%", "--seed", 1]], ids=["strict", "loss"])
def test_the_blob_store(in_a_run, options):
    in_a_run(store_and_fetch("blob_store", "127.0.0.1:7471"), "--expect-traffic=300kB", *options)


@both_links
@pytest.mark.parametrize("nic", [0, 1])
def test_the_blob_store_reconnects_when_one_of_two_nics_fails(in_a_run, nic):
    failing, spare = f"127.0.0.{1 + nic}:7471", f"127.0.0.{2 - nic}:7471"
    # The client opens the pipe once it has stored the first file, and so while it is connected.
    script = f"""
        mkfifo pipe; blob_store put {failing},{spare} small pipe & client=$!
        {{ ferroce fault port-down ferroce{nic}; cat large; }} >pipe
        wait $client
        blob_store get {spare} small pipe >fetched
        cat small large | cmp - fetched
        blob_store stop {spare}"""
    assert f"{failing}: " in in_a_run(script, "--nics", 2).stderr


@pytest.mark.parametrize("roles", ["guest serves", "guest connects", "within the guest"])
def test_the_blob_store_on_soft_roce(guest, built, roles):
    server = guest.peer if roles == "guest connects" else guest
    client = guest.peer if roles == "guest serves" else guest
    store, address = built.example("blob_store"), f"{server.address}:7471"
    make_blobs(client.directory)
    script = store_and_fetch(store, "127.0.0.1:7471" if client is server else address)
    serve = server.native(store, "serve", "0.0.0.0:7471")
    pair(server, serve, client, client.native("sh", "-ec", script), ready="listening")


def test_a_listener_on_loopback_refuses_other_hosts_though_linux_lets_them_in(guest, built):
    echo = built.example("echo")
    server = guest.spawn(echo, "server", "127.0.0.1:7471")
    server.wait_for_output("listening on")
    refused = guest.peer.run(*guest.peer.native(echo, "client", f"{guest.address}:7471"), check=False)
    assert "its program refused" in refused.stderr
    assert "ok: " in guest.run(echo, "client", "127.0.0.1:7471").stdout


def http(built, server, client):
    program, address = built.example("http"), f"{server.address}:7471"
    commands = server.native(program, "server", address), client.native(program, "client", address)
    assert "ok: " in pair(server, commands[0], client, commands[1], ready="listening on")[1].stdout


@both_links
def test_http_over_a_stream(host, built):
    http(built, host, host)


def test_http_with_soft_roce(guest, built):
    http(built, guest, guest.peer)
