"""How seamkit recognises Kafka in a project, and what `seamkit init` proposes for it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from seamkit.spi.traits import Traits

if TYPE_CHECKING:
    from seamkit.spi.draft import Draft

TRAITS = Traits(
    drivers=("confluent_kafka", "kafka", "aiokafka"),
    connects=r"(AIO)?(Kafka)?(Producer|Consumer)",
    native_clients={"confluent_kafka": ("Producer", "Consumer")},
    native_destinations="seamkit.services.kafka.traits:destinations",
    stand_ins=("mockafka",),
    requirements=r"confluent-kafka|kafka-python.*|aiokafka|faust.*|\[kafka\]",
    images=r"(cp-)?kafka|redpanda",
    schemes={"kafka": 9092},
    variables={r"BOOTSTRAP_SERVERS?|KAFKA_(BROKERS?|SERVERS)": "{bootstrap_servers}"},
    usual_exports={"KAFKA_BOOTSTRAP_SERVERS": "{bootstrap_servers}"},
    proposer="seamkit.services.kafka.traits:propose",
    nix_packages=("apacheKafka", "jre_headless"),
)

_BROKER = r"(?:\w+://)?(?:\[([^\]]+)\]|([^\s,:]+))(?::(\d+))?"
_SUBSCRIBES = (
    r"""(?:\.subscribe\(\s*(?:topics=)?[\[(]?|KafkaConsumer\(|\b(?:[A-Z_]+_)?TOPIC(?:_NAME)?\s*=)"""
    r"""\s*["']([A-Za-z0-9][A-Za-z0-9._-]{0,159})["']"""
)
#: Every reset looks at each declared topic, so `init` declares no more than this.
_MOST_TOPICS = 10


def destinations(
    driver: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Iterator[tuple[str, int, str | None]]:
    """Tell the egress guard which brokers a new confluent-kafka client will connect to."""
    # The client's settings come as a dict, as keywords, or as both.
    given = {**(arguments[0] if arguments and isinstance(arguments[0], Mapping) else {}), **keywords}
    servers = given.get("bootstrap.servers") or given.get("metadata.broker.list") or ""
    for bracketed, host, port in re.findall(_BROKER, str(servers)):
        yield bracketed or host, int(port or TRAITS.default_ports[0]), None


def propose(draft: "Draft") -> list["Draft"]:
    """List the topics. On a shared broker, topics and groups are renamed, so also export their names."""
    if draft.is_dedicated:
        _declare_subscribed_topics(draft)
        return [draft]
    topics = set()
    for name, reads in sorted(draft.reads.items()):
        words = name.split("_")
        default = next((read.default for read in reads if re.fullmatch(r"[A-Za-z0-9._-]+", read.default)), "")
        if "TOPIC" in words and (words[-1] in ("TOPIC", "NAME") or words[-2] == "TOPIC"):
            topic = default or name.lower()
            topics.add(topic)
            draft.export(name, f"{{topics[{topic}]}}", reads[0].where)
        elif re.search(r"(KAFKA|CONSUMER)_GROUP(_ID)?$", name):
            draft.export(name, "{prefix}" + (default or "app"), reads[0].where)
    draft.set("topics", sorted(topics), "the variables below")
    draft.note(
        "Each worker has its own copy of Kafka's `topics`, under other names, so the application must read "
        'those from its settings: list each topic, and export it as in ORDERS_TOPIC = "{topics[orders]}".'
    )
    return [draft]


def _declare_subscribed_topics(draft: "Draft") -> None:
    """List the topics that the code subscribes to by name.

    A consumer that subscribes before its topic exists may wait for minutes to notice the topic.
    """
    files = draft.files
    if files.first(r"\bNewTopic\b|create_topics", files.python):
        return  # Code that creates a topic fails if the topic exists already.
    about_kafka = [path for path in files.python if "kafka" in files.text(path).lower()]
    found = {match[1]: where for match, where in files.search(_SUBSCRIBES, about_kafka)}
    if 0 < len(found) <= _MOST_TOPICS:
        draft.set("topics", sorted(found), next(iter(found.values())))
