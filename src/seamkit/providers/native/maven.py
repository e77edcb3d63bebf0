"""Finds the jars that Maven coordinates need at run time, by Maven's rules and without Maven.

`resolve` walks the dependencies breadth first. `Repository` reads them from POM files, with their parents,
properties and profiles. `order` and `within` compare versions as Maven does.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from xml.etree.ElementTree import Element, fromstring

_AT_RUN_TIME = ("", "compile", "runtime")


#: The release of the JVM that runs the jars, which chooses among a POM's profiles.
_JAVA = "21"
_PROPERTY = re.compile(r"\$\{([^}]+)\}")
_RANGE = re.compile(r"([\[(])([^,\])]*)(,?)([^\])]*)([\])])")
_BEFORE_RELEASE = {
    "alpha": -5,
    "a": -5,
    "beta": -4,
    "b": -4,
    "milestone": -3,
    "m": -3,
    "rc": -2,
    "cr": -2,
    "snapshot": -1,
}


def resolve(coordinates: Sequence[str], read: Callable[[str], bytes]) -> list[dict[str, str]]:
    """A lock's entry for each jar. Of two versions of one artifact, the nearer to the request wins.

    `read` returns the file at a path of the repository.
    """
    repository = Repository(read)
    chosen: dict[tuple[str, ...], Artifact] = {}
    level = [Dependency(Artifact.parse(text)) for text in coordinates]
    with ThreadPoolExecutor(8) as pool:
        while level:
            fresh = []
            for dependency in level:
                if dependency.artifact.key not in chosen:
                    artifact = chosen[dependency.artifact.key] = repository.settle(dependency.artifact)
                    fresh.append(replace(dependency, artifact=artifact))
            needs = pool.map(repository.dependencies, [wanted.artifact for wanted in fresh])
            level = [
                replace(need, exclusions=need.exclusions + parent.exclusions)
                for parent, own in zip(fresh, needs, strict=True)
                for need in own
                if need.scope in _AT_RUN_TIME and not need.optional and not parent.excludes(need.artifact)
            ]
        jars = list(dict.fromkeys(found for found in chosen.values() if found.kind in ("jar", "bundle")))
        digests = pool.map(lambda jar: hashlib.sha256(read(jar.path("jar"))).hexdigest(), jars)
        return [
            {"group": jar.group, "name": jar.name, "version": jar.version, "classifier": jar.classifier}
            | {"sha256": digest}
            for jar, digest in zip(jars, digests, strict=True)
        ]


@dataclass(frozen=True)
class Artifact:
    """One file of a repository."""

    group: str
    name: str
    version: str
    classifier: str = ""
    kind: str = "jar"

    @classmethod
    def parse(cls, coordinates: str) -> "Artifact":
        """From `group:name:version[:classifier]` or `group:name:type[:classifier]:version`."""
        match coordinates.split(":"):
            case [group, name, "jar" | "pom" as kind, *classifier, version]:
                return cls(group, name, version, "".join(classifier), kind)
            case [group, name, version, *classifier]:
                return cls(group, name, version, "".join(classifier))
            case [group, name]:
                return cls(group, name, "RELEASE")
        raise ValueError(f"{coordinates!r} is not group:artifact:version")

    @property
    def key(self) -> tuple[str, ...]:
        """What identifies the artifact, whatever its version."""
        return self.group, self.name, self.classifier, self.kind

    @property
    def folder(self) -> str:
        """The repository's folder for all versions of the artifact."""
        return f"{self.group.replace('.', '/')}/{self.name}"

    def path(self, extension: str) -> str:
        """The repository's path of the artifact's jar or POM."""
        words = (self.name, self.version, self.classifier if extension != "pom" else "")
        return f"{self.folder}/{self.version}/{'-'.join(filter(None, words))}.{extension}"


@dataclass(frozen=True)
class Dependency:
    """One `<dependency>` of a POM."""

    artifact: Artifact
    scope: str = ""
    optional: bool = False
    #: Pairs of a group and a name, either of which may be `*`.
    exclusions: tuple[tuple[str, str], ...] = ()

    def excludes(self, other: Artifact) -> bool:
        """Whether `other` is unwanted anywhere below this dependency."""
        return any(
            group in ("*", other.group) and name in ("*", other.name) for group, name in self.exclusions
        )


class Repository:
    """Answers questions about artifacts from their POM files, each of which is read once."""

    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read = read
        self._xml: Callable[[str], Element] = cache(self._read_xml)

    def settle(self, artifact: Artifact) -> Artifact:
        """The artifact at the highest version that its range allows, and at its new name if it moved."""
        wanted = "(,)" if artifact.version in ("RELEASE", "LATEST") else artifact.version
        if is_range(wanted):
            listed = self._xml(f"{artifact.folder}/maven-metadata.xml").iterfind(
                "versioning/versions/version"
            )
            fitting = [entry.text for entry in listed if entry.text and within(entry.text, wanted)]
            if not fitting:
                raise ValueError(f"no version of {artifact.group}:{artifact.name} is in {wanted}")
            artifact = replace(artifact, version=max(fitting, key=order))
        moved = self._xml(artifact.path("pom")).find("distributionManagement/relocation")
        if moved is None:
            return artifact
        names = {"group": "groupId", "name": "artifactId", "version": "version"}
        return replace(
            artifact, **{key: _text(moved, tag) for key, tag in names.items() if _text(moved, tag)}
        )

    def dependencies(self, artifact: Artifact) -> list[Dependency]:
        """The dependencies of an artifact and its parents, completed from `dependencyManagement`."""
        managed, found = self._managed(artifact), []
        for key, own in self._declared(artifact, "dependencies").items():
            rule = managed.get(key, own)
            versioned = replace(own.artifact, version=own.artifact.version or rule.artifact.version)
            found.append(
                Dependency(
                    versioned, own.scope or rule.scope, own.optional, own.exclusions or rule.exclusions
                )
            )
        return found

    def _managed(self, artifact: Artifact) -> dict[tuple[str, ...], Dependency]:
        managed = self._declared(artifact, "dependencyManagement/dependencies")
        for bill in [dependency for dependency in managed.values() if dependency.scope == "import"]:
            managed = self._managed(bill.artifact) | managed
        return managed

    def _declared(self, artifact: Artifact, section: str) -> dict[tuple[str, ...], Dependency]:
        """The dependencies in one section of the POM and its parents, with properties filled in."""
        parts = list(self._parts(artifact))
        properties = {
            entry.tag: (entry.text or "").strip()
            for part in reversed(parts)
            for entry in part.iterfind("properties/*")
        }
        project = self._xml(artifact.path("pom"))
        own = {"groupId": artifact.group, "artifactId": artifact.name, "version": artifact.version}
        own |= {f"parent.{tag}": _text(project, f"parent/{tag}") for tag in own}
        properties = (
            own | properties | {f"{stem}.{tag}": own[tag] for stem in ("project", "pom") for tag in own}
        )

        def value(element: Element, tag: str) -> str:
            text = _text(element, tag)
            for _ in range(10):  # a property may name another, or itself
                text = _PROPERTY.sub(lambda match: properties.get(match[1], match[0]), text)
            return text

        found: dict[tuple[str, ...], Dependency] = {}
        for declared in (element for part in parts for element in part.iterfind(f"{section}/dependency")):
            names = (value(declared, tag) for tag in ("groupId", "artifactId", "version", "classifier"))
            needed = replace(Artifact(*names), kind=value(declared, "type") or "jar")
            excluded = tuple(
                (value(one, "groupId"), value(one, "artifactId")) for one in declared.iterfind("exclusions/*")
            )
            found.setdefault(
                needed.key,
                Dependency(needed, value(declared, "scope"), value(declared, "optional") == "true", excluded),
            )
        return found

    def _parts(self, artifact: Artifact) -> Iterator[Element]:
        """The POM's active profiles, the POM, and then the same of each parent. Earlier ones win."""
        project = self._xml(artifact.path("pom"))
        profiles = project.findall("profiles/profile")
        by_default = [
            profile for profile in profiles if _text(profile, "activation/activeByDefault") == "true"
        ]
        yield from reversed([profile for profile in profiles if _is_active(profile)] or by_default)
        yield project
        if (parent := project.find("parent")) is not None:
            yield from self._parts(
                Artifact(*(_text(parent, tag) for tag in ("groupId", "artifactId", "version")))
            )

    def _read_xml(self, path: str) -> Element:
        root = fromstring(self._read(path))
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
        return root


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _is_active(profile: Element) -> bool:
    """Whether a profile applies with no property set. A lock serves every platform, so no OS matches."""

    def holds(condition: Element) -> bool:
        if condition.tag == "jdk":
            text = (condition.text or "").strip()
            if is_range(text):
                return within(_JAVA, text)
            is_this_java = text.lstrip("!") == _JAVA
            return not is_this_java if text.startswith("!") else is_this_java
        return condition.tag == "property" and "!" in (
            _text(condition, "name")[:1],
            _text(condition, "value")[:1],
        )

    conditions = [
        condition for condition in profile.iterfind("activation/*") if condition.tag != "activeByDefault"
    ]
    return bool(conditions) and all(map(holds, conditions))


def order(version: str) -> list[tuple[int, int, str]]:
    """A key by which `1.0-rc1` < `1` = `1.0.Final` < `1.0-jre` < `1.0.1`."""
    key: list[tuple[int, int, str]] = []
    for word in [*re.findall(r"\d+|[a-z]+", version.lower()), "final"]:
        if word.isdigit():
            key.append((2, int(word), ""))
            continue
        while key and key[-1] == (2, 0, ""):
            key.pop()
        if word in ("final", "ga", "release"):
            break
        key.append((_BEFORE_RELEASE[word], 0, "") if word in _BEFORE_RELEASE else (1, 0, word))
    return [*key, (0, 0, "")]


def is_range(text: str) -> bool:
    """Whether the text is a range, or several, and not one version."""
    return text.startswith(("[", "("))


def within(version: str, ranges: str) -> bool:
    """Whether one of the ranges holds the version."""
    own = order(version)
    for opening, low, comma, high, closing in _RANGE.findall(ranges.replace(" ", "")):
        high = high if comma else low
        above = not low or own > order(low) or (opening == "[" and own == order(low))
        below = not high or own < order(high) or (closing == "]" and own == order(high))
        if above and below:
            return True
    return False
