import datetime
import ipaddress
import random
import uuid

import pytest

from tilestream._storage import open_store


@pytest.fixture(autouse=True)
def syncing(monkeypatch, real_fsync):
    monkeypatch.setattr("os.fsync", real_fsync)


@pytest.fixture(scope="session")
def data():
    return random.Random(0).randbytes(100_000)


@pytest.fixture
def filled(s3, data):
    """An S3 store that holds `data` as "p/a", whose client is new and has made its first read."""
    s3.options["config_kwargs"] = {"user_agent_extra": uuid.uuid4().hex}
    store = open_store(s3.url, s3.options)
    store.write("p/a", data)
    store.read_versioned("p/a")
    s3.proxy.reset()
    return store


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("tilestream._storage.responses.Patience.SHORTEST", 0.1)


@pytest.fixture
def certificate(tmp_path):
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (tmp_path / "server.pem").write_bytes(
        builder.add_extension(address, critical=False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(tmp_path / "server.pem")
