"""The operations of a spec and the credentials that they need, in one form for Swagger 2.0 and OpenAPI 3."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, product
from urllib.parse import urlsplit

from seamkit.contracts.documents import Documents, Node

METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
_ORIGIN = re.compile(r"^((.*?:)?//[^/]*|\{[^}]*\}[^/]*|[^/.][^/]*[.:][^/]*|\.)")
#: A `{name}` in a path or in a server's URL.
PATH_VARIABLE = re.compile(r"\{([^}]*)\}")
_SEPARATORS = {"ssv": " ", "tsv": "\t", "pipes": "|", "spaceDelimited": " ", "pipeDelimited": "|"}
# OpenAPI 3 says to ignore parameters of these names.
_RESERVED_HEADERS = ("accept", "content-type", "authorization")
_MAX_BASES = 64
#: The credentials of which a request needs all. An operation takes any one of its requirements.
Requirement = frozenset["Credential"]
_TOKEN = "an OAuth access token"
_ANY_BODY: dict[str, object] = {"content": {"*/*": {"schema": {}}}}
_ISSUED = {"content": {"*/*": {"schema": {"type": "object", "required": ["access_token"]}}}}


@dataclass(frozen=True)
class Parameter:
    """A parameter or a response header, and how it is written on the wire."""

    name: str
    location: str
    node: Node
    schema: Node
    required: bool
    style: str = "form"
    explode: bool = True
    separator: str = ","
    #: Whether its value is a JSON text.
    is_json: bool = False


@dataclass(frozen=True)
class Content:
    """A request body or a response, with a schema for each media type. A schema's value may be None."""

    node: Node
    schemas: dict[str, Node]
    required: bool = False
    #: False where the spec names no media type, and `*/*` stands in.
    typed: bool = True


@dataclass(frozen=True, eq=False)
class Operation:
    """One method of one path."""

    method: str
    path: str
    bases: tuple[str, ...]
    node: Node
    item: Node
    documents: Documents
    #: Whether it is an OAuth token endpoint that only a security scheme names.
    is_implied: bool = False

    @property
    def label(self) -> str:
        """The method and path, such as `GET /pets/{id}`."""
        return f"{self.method} {self.path}"

    @property
    def bare_path(self) -> str:
        """The path without the query or fragment by which some specs tell operations on one path apart."""
        return re.split(r"\{[?&]|[?#]", self.path)[0]

    @property
    def statuses(self) -> list[str]:
        """The keys under `responses`, such as `200`, `4XX` and `default`."""
        return [key for key in self._responses().members() if not key.startswith("x-")]

    def parameters(self, location: str) -> list[Parameter]:
        """The parameters of the operation and of its path at a location, such as "query"."""
        declared = {
            str(node.get("name")).lower() if location == "header" else str(node.get("name")): node
            for node in self._parameter_nodes()
            if node.get("in") == location
        }
        return [
            parameter(name, location, node)
            for name, node in declared.items()
            if location != "header" or name not in _RESERVED_HEADERS
        ]

    def dangling_parameters(self) -> list[Node]:
        """The parameters whose `$ref` leads nowhere."""
        return [node for node in self._parameter_nodes() if node.get("$ref")]

    def api_keys(self) -> set[str]:
        """Names of the parameters that carry credentials."""
        root = self.documents.root
        schemes = root["securityDefinitions"].members() | root["components"]["securitySchemes"].members()
        return {str(self.documents.follow(scheme).get("name")) for scheme in schemes.values()}

    def request_body(self) -> Content | None:
        """The request body, or None if the spec describes none."""
        if self.node.get("requestBody"):
            return self._content(self.documents.follow(self.node["requestBody"]), "consumes")
        bodies = self.parameters("body")
        return self._content(bodies[-1].node, "consumes") if bodies else None

    def response(self, status: int) -> Content | None:
        """The most specific response that covers the status."""
        responses = {key.upper(): node for key, node in self._responses().members().items()}
        for key in (str(status), f"{status // 100}XX", "DEFAULT"):
            if key in responses:
                return self._content(self.documents.follow(responses[key]), "produces")
        return None

    def _responses(self) -> Node:
        return self.documents.follow(self.node["responses"])

    def _parameter_nodes(self) -> list[Node]:
        listed = self.item["parameters"].elements() + self.node["parameters"].elements()
        return [self.documents.follow(node) for node in listed]

    def _content(self, node: Node, swagger_key: str) -> Content:
        required = node.get("required") is True
        if node.get("schema") is None or node.get("content"):
            media = node["content"].members()
            return Content(node, {name: entry["schema"] for name, entry in media.items()}, required)
        holder = self.documents.root if self.node.get(swagger_key) is None else self.node
        names = holder[swagger_key].strings()
        return Content(node, dict.fromkeys(names or ["*/*"], node["schema"]), required, typed=bool(names))


def parameter(name: str, location: str, node: Node) -> Parameter:
    """Read a parameter or a response header. In Swagger 2.0 the same node is also its schema."""
    required = node.get("required") is True
    if content := node["content"].members():
        media_type, media = next(iter(content.items()))
        return Parameter(name, location, node, media["schema"], required, is_json="json" in media_type)
    if node.get("schema") is None:
        style = str(node.get("collectionFormat"))
        separator = _SEPARATORS.get(style, ",")
        return Parameter(name, location, node, node, required, explode=style == "multi", separator=separator)
    style = str(node.get("style") or ("simple" if location in ("path", "header") else "form"))
    explode = node.get("explode") is True or (node.get("explode") is None and style == "form")
    return Parameter(
        name, location, node, node["schema"], required, style, explode, _SEPARATORS.get(style, ",")
    )


def read_operations(documents: Documents) -> Iterator[Operation]:
    """Every operation under `paths`."""
    root = documents.root
    for path, listed in documents.follow(root["paths"]).members().items():
        if path.startswith("x-"):
            continue
        item = documents.follow(listed)
        # What a path behind a dangling `$ref` offers is unknown, so no method of it is wrong.
        declared = dict.fromkeys(METHODS, item) if item.get("$ref") else item.members()
        for method, node in (declared | listed.members()).items():
            if method in METHODS and isinstance(node.value, dict):
                operation = documents.follow(node)
                yield Operation(
                    method.upper(), path, bases_of(operation, item, root), operation, item, documents
                )


def bases_of(*holders: Node) -> tuple[str, ...]:
    """The base paths of the first holder that lists servers. The last one is the root of the spec."""
    servers = next(filter(None, (holder["servers"].elements() for holder in holders)), [])
    paths = [_ORIGIN.sub("", url) for server in servers for url in _urls(server)]
    paths += holders[-1]["basePath"].strings()
    return tuple(dict.fromkeys(f"/{path.strip('/')}" for path in paths if path.strip("/")))


def _urls(server: Node) -> Iterator[str]:
    """The server's URL for each choice of its variables. A variable with no `enum` also stays as `{name}`."""
    parts = PATH_VARIABLE.split(str(server.get("url") or ""))
    choices = [[part] for part in parts]
    for index in range(1, len(parts), 2):
        variable = server["variables"][parts[index]]
        listed = [choice.value for choice in variable["enum"].elements()] or [f"{{{parts[index]}}}"]
        choices[index] = [str(value) for value in (variable.get("default"), *listed) if value is not None]
    return map("".join, islice(product(*choices), _MAX_BASES))


@dataclass(frozen=True)
class Credential:
    """One security scheme as an operation uses it. The scheme's name plays no part in comparisons."""

    #: Where a request has it, in words. Empty for one that no request shows, such as a client certificate.
    carrier: str
    scopes: frozenset[str] = frozenset()
    #: The ways to get an OAuth token, as "flow URL".
    grants: frozenset[str] = frozenset()
    node: Node = field(default_factory=lambda: Node(None), compare=False)

    def __str__(self) -> str:
        details = [*sorted(self.grants), *(f"scope {scope}" for scope in sorted(self.scopes))]
        return (self.carrier or str(self.node.get("type"))) + (f" ({', '.join(details)})" if details else "")


def security_of(operation: Operation) -> Node:
    """The `security` list that applies to the operation: its own, or else the spec's."""
    own = operation.node["security"]
    return operation.documents.root["security"] if own.value is None else own


def requirements(operation: Operation) -> list[Requirement]:
    """The sets of credentials that the operation accepts. An empty set lets any request through."""
    schemes = _schemes(operation.documents)
    return [
        frozenset(
            _credential(schemes.get(name, Node(None)), scopes) for name, scopes in listed.members().items()
        )
        for listed in security_of(operation).elements()
    ] or [frozenset()]


def in_words(alternatives: list[Requirement]) -> str:
    """Describe requirements for a message, such as "the header x-key, or Basic credentials"."""
    return ", or ".join(
        " and ".join(sorted(map(str, requirement))) or "no credentials" for requirement in alternatives
    )


def carriers(sent: Mapping[str, Mapping[str, list[str]]]) -> set[str]:
    """Name each non-empty part of a request that could hold a credential, as `Credential.carrier` does."""
    found = {
        _key_carrier(location, name)
        for location, texts in sent.items()
        for name, values in texts.items()
        if any(value.strip() for value in values)
    }
    for value in sent["header"].get("authorization", []):
        scheme, _, rest = value.strip().partition(" ")
        if rest:
            found.add(_http_carrier(scheme))
    if found & {_http_carrier("bearer"), _http_carrier("dpop"), _key_carrier("query", "access_token")}:
        found.add(_TOKEN)
    return found


def is_met(requirement: Requirement, carried: set[str]) -> bool:
    """Whether a request with these carriers has every required credential. Values are not checked."""
    return all(credential.carrier in carried for credential in requirement if credential.carrier)


def key_names(documents: Documents) -> set[str]:
    """The headers, query parameters and cookies that hold an API key."""
    return {name for scheme in _schemes(documents).values() for name in scheme["name"].strings()}


def token_operations(documents: Documents, declared: list[Operation]) -> Iterator[Operation]:
    """The OAuth token endpoints that the spec names in its schemes, and lists under no path."""
    known = {base + operation.path for operation in declared for base in ("", *operation.bases)}
    for scheme in _schemes(documents).values():
        for flow in (scheme, *scheme["flows"].members().values()):
            for url in (*flow["tokenUrl"].strings(), *flow["refreshUrl"].strings()):
                # Brackets would be read as an IPv6 address, and only the path matters.
                path = "/" + urlsplit(url.replace("[", "").replace("]", "")).path.lstrip("./")
                if path not in known:
                    known.add(path)
                    responses = {"200": _ISSUED, "default": _ANY_BODY}
                    described = {"security": [], "requestBody": _ANY_BODY, "responses": responses}
                    node = Node(described, flow.file, flow.path)
                    bases = bases_of(documents.root)
                    yield Operation("POST", path, bases, node, node, documents, is_implied=True)


def _schemes(documents: Documents) -> dict[str, Node]:
    root = documents.root
    listed = root["securityDefinitions"].members()
    listed |= documents.follow(root["components"]["securitySchemes"]).members()
    return {name: documents.follow(scheme) for name, scheme in listed.items()}


def _credential(scheme: Node, scopes: Node) -> Credential:
    kind, carrier = str(scheme.get("type")).lower(), ""
    if kind == "apikey":
        carrier = _key_carrier(str(scheme.get("in")).lower(), str(scheme.get("name")))
    elif kind in ("http", "basic"):
        carrier = _http_carrier(str(scheme.get("scheme") or "basic"))
    elif kind in ("oauth2", "openidconnect"):
        carrier = _TOKEN
    flows = scheme["flows"].members() or {scheme.get("flow") or "discovery": scheme}
    grants = frozenset(
        f"{name} {url}"
        for name, flow in flows.items()
        if (url := flow.get("tokenUrl") or flow.get("authorizationUrl") or flow.get("openIdConnectUrl"))
    )
    return Credential(carrier, frozenset(scopes.strings()), grants, scheme)


def _key_carrier(location: str, name: str) -> str:
    noun = "query parameter" if location == "query" else location
    return f"the {noun} {name.lower() if location == 'header' else name}"


def _http_carrier(scheme: str) -> str:
    return f"{scheme.title()} credentials"
