"""Serves a stubbed partner under its real host names, with or without TLS.

`Hosts` routes the names to a relay that ends TLS in front of the stub. The certificates come from an
`Authority` that exists for one process of one run, and whose key is never written to a file.
"""

import os
import secrets
import socket
import ssl
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from functools import cache, partial, wraps
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from seamkit.config.validation import invalid
from seamkit.core.clock import wall_time
from seamkit.network import routes, sockets
from seamkit.network.relay import CHUNK, Link, Relay, pass_on

_TLS_HANDSHAKE = b"\x16"
# Leases are made in parallel, and share the authority and its file.
_lock = threading.Lock()
#: These name the trusted certificates for OpenSSL, Go, requests, curl, AWS, Node, httplib2 and gRPC.
TRUST_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "HTTPLIB2_CA_CERTS",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
_PEM = serialization.Encoding.PEM
_Key = ec.EllipticCurvePrivateKey


class Hosts:
    """Leads `hosts` to `target`. Each is a `name:port`, or a name for the ports 443 and 80."""

    def __init__(self, hosts: Sequence[str], target: tuple[str, int], bundle: Path | None) -> None:
        places = [
            (name, port)
            for name, _, given in (host.partition(":") for host in hosts)
            for port in ([int(given)] if given else [443, 80])
        ]
        with _lock, ExitStack() as undo:
            if bundle is None:
                bundle = Path(undo.enter_context(tempfile.TemporaryDirectory()), "authority.pem")
            authority = Authority.of_this_process()
            if not bundle.exists():
                authority.write_bundle(bundle)
            self._context = authority.server_context(list(dict.fromkeys(name for name, _ in places)))
            listener = sockets.listening(("127.0.0.1", 0))
            undo.callback(Relay(listener, partial(sockets.connect, target), self._carry).close)
            for name, port in dict.fromkeys(places):
                if routes.target_of(name, port):
                    raise invalid(f"two services have {name} among their hosts", "Leave it to one of them.")
                undo.callback(routes.add(name, port, listener.getsockname()))
            self._undo = undo.pop_all()
        #: The variables that make other programs trust the certificate.
        self.env = dict.fromkeys(TRUST_VARIABLES, str(bundle))

    def close(self) -> None:
        """Stop answering for the names."""
        self._undo.close()

    def _carry(self, link: Link) -> None:
        if link.client.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
            connection = _TlsConnection(self._context, link)
            link.both_ways(connection.pass_requests, connection.pass_replies)
        else:
            pass_on(link)


class _TlsConnection:
    """Decrypts one connection, through buffers and a lock, since OpenSSL cannot read and write at once."""

    def __init__(self, context: ssl.SSLContext, link: Link) -> None:
        self._link = link
        self._server = link.connect()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._lock = threading.Lock()

    def pass_requests(self) -> None:
        is_open = True
        while is_open and (data := self._link.client.recv(CHUNK)):
            plain = bytearray()
            with self._lock:
                self._incoming.write(data)
                with suppress(ssl.SSLWantReadError):
                    with suppress(ssl.SSLZeroReturnError):
                        while piece := self._tls.read(CHUNK):
                            plain += piece
                    is_open = False
                self._flush()
            if plain:
                self._server.sendall(plain)
        self._link.pass_end(self._server)

    def pass_replies(self) -> None:
        while data := self._server.recv(CHUNK):
            with self._lock:
                self._tls.write(data)
                self._flush()
        if not self._link.is_cut:
            with self._lock:
                with suppress(ssl.SSLError):
                    self._tls.unwrap()
                self._flush()
        self._link.pass_end(self._link.client)

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._link.client.sendall(self._outgoing.read())


class Authority:
    """The certificate authority of this process. Get it with `Authority.of_this_process()`."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name("seamkit test run")
        #: By host, the certificates to accept.
        self._trusted: dict[str, str] = {}
        signs_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        constraints = x509.BasicConstraints(ca=True, path_length=0)
        self._certificate = _sign(
            self._name, self._key, self._name, self._key, constraints, signs_only
        ).decode()
        # Many Python clients ignore the variables: Stripe's SDK brings its own list of authorities, and
        # aiohttp reads the list once, at import. So each context learns of this one when it needs to.
        for method in ("wrap_socket", "wrap_bio"):
            setattr(ssl.SSLContext, method, self._wrap_to_add_trust(getattr(ssl.SSLContext, method)))

    @staticmethod
    @cache
    def of_this_process() -> "Authority":
        """Return the one authority, which is made on first use."""
        return Authority()

    def server_context(self, hosts: Sequence[str]) -> ssl.SSLContext:
        """A server's TLS context with a certificate for `hosts`, which this process then accepts."""
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = _sign(self._name, self._key, _name("seamkit lease"), key, *_server_extensions(hosts))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(_private_pem(key) + certificate)
            context.load_cert_chain(file.name)
        self.trust(hosts, self._certificate)
        return context

    def trust(self, hosts: Sequence[str], certificate: str) -> None:
        """Have Python in this process accept this certificate, or those that it signed, from these hosts."""
        for host in hosts:
            if certificate not in self._trusted.setdefault(host, ""):
                self._trusted[host] += certificate

    def write_bundle(self, path: Path) -> None:
        """Write this authority and those already trusted to one file, for `TRUST_VARIABLES` to name."""
        import certifi

        named = [Path(name) for variable in TRUST_VARIABLES if (name := os.environ.get(variable))]
        files = dict.fromkeys([*named, Path(certifi.where())])
        usual = [file.read_bytes() for file in files if file.is_file()]
        path.write_bytes(b"\n".join([self._certificate.encode(), *usual]))

    def _wrap_to_add_trust(self, wrap: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(wrap)
        def wrap_trusting(context: ssl.SSLContext, *arguments: Any, **keywords: Any) -> Any:
            host = keywords.get("server_hostname") or next(
                (argument for argument in arguments if isinstance(argument, str | bytes)), ""
            )
            if trusted := self._trusted.get(os.fsdecode(host).lower().rstrip(".")):
                context.load_verify_locations(cadata=trusted)
            return wrap(context, *arguments, **keywords)

        return wrap_trusting


def self_signed(hosts: Sequence[str]) -> str:
    """A key and its certificate, for a server that ends TLS itself. The key can sign nothing else."""
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"seamkit server {secrets.token_hex(4)}")
    certificate = _sign(name, key, name, key, x509.BasicConstraints(False, None), *_server_extensions(hosts))
    return (_private_pem(key) + certificate).decode()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _server_extensions(hosts: Sequence[str]) -> list[x509.ExtensionType]:
    def named(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ip_address(host))
        except ValueError:
            return x509.DNSName(host)

    return [
        x509.SubjectAlternativeName(map(named, hosts)),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    ]


def _private_pem(key: _Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _sign(
    issuer: x509.Name, issuers_key: _Key, subject: x509.Name, key: _Key, *extensions: x509.ExtensionType
) -> bytes:
    now = datetime.fromtimestamp(wall_time(), UTC)
    draft = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=30))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuers_key.public_key()), False)
    )
    for extension in extensions:
        draft = draft.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
    return draft.sign(issuers_key, hashes.SHA256()).public_bytes(_PEM)
