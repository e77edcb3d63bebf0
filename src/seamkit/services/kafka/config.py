"""The settings of a `kafka` service."""

import re
from collections.abc import Iterable
from typing import Literal

from pydantic import PositiveInt, field_validator, model_validator

from seamkit.config.validation import suggest
from seamkit.spi import ServiceConfig

#: The name of the second listener, which `local_port` and `faults` need. A Kafka client asks for the broker's
#: address and reconnects to it, which would bypass the relay. So the relay leads to a listener that
#: advertises the relay's own port, which is chosen before the broker starts.
RELAYED = "RELAYED"
#: The listener's port in a container.
RELAYED_PORT = 29092


class KafkaConfig(ServiceConfig):
    """The keys of a `kafka` service."""

    #: The topics to create. A name may have up to 160 characters.
    topics: tuple[str, ...] = ()
    #: How many partitions each topic has.
    partitions: PositiveInt = 1
    #: The topics in which a matching record fails `wait_for_record` at once. By default they are those whose
    #: names end in `dlq`, `dlt` or `dead-letter`.
    dead_letters: tuple[str, ...] | None = None
    #: The consumer groups, with or without the prefix, whose members and offsets a reset leaves alone.
    lasting_groups: tuple[str, ...] = ()
    #: Which broker to run. Redpanda always runs under compose. If you set `SEAMKIT_KAFKA_IMAGE`, give a
    #: Redpanda service another key than `kafka`, or that image is used for it too.
    broker: Literal["kafka", "redpanda"] = "kafka"

    @field_validator("topics")
    @classmethod
    def _legal_names(cls, topics: tuple[str, ...]) -> tuple[str, ...]:
        for name in topics:
            # Kafka allows 249 characters, and the worker's prefix needs its share.
            if not re.fullmatch(r"[A-Za-z0-9._-]{1,160}", name):
                raise ValueError(f"{name!r} is not 1 to 160 letters, digits, dots, hyphens and underscores")
        if len({name.replace(".", "_") for name in topics}) < len(topics):
            raise ValueError("two are the same; to Kafka, a dot and an underscore are one character")
        return topics

    @model_validator(mode="after")
    def _dead_letters_are_declared(self) -> "KafkaConfig":
        undeclared = set(self.dead_letters or ()) - set(self.topics)
        if undeclared and self.server != "dedicated":
            name = next(iter(undeclared))
            raise ValueError(f"dead_letters has {name!r}, which topics lacks. {suggest(name, self.topics)}")
        return self

    @model_validator(mode="after")
    def _exported_topics_are_declared(self) -> "KafkaConfig":
        for variable, template in self.export.items():
            for bracket, name in re.findall(r"(?<!\{)\{topics([.\[])([^\]}]*)", template):
                if name not in self.topics or bracket == "." or name.isdigit():
                    hint = "Write {topics[NAME]}, or {prefix}NAME."
                    raise ValueError(
                        f"export.{variable} names no topic. "
                        + (hint if name in self.topics else suggest(name, self.topics))
                    )
        return self

    @model_validator(mode="after")
    def _a_relay_needs_its_own_broker(self) -> "KafkaConfig":
        if self.is_relayed and self.server != "dedicated":
            raise ValueError(
                'local_port and faults need server = "dedicated": clients reconnect to the address that '
                "the broker advertises, and a shared broker cannot advertise each worker's own"
            )
        return self

    @property
    def is_relayed(self) -> bool:
        """Whether clients reach the broker through the lease's relay."""
        return bool(self.local_port or self.faults)

    def dead_letters_among(self, topics: Iterable[str]) -> tuple[str, ...]:
        """The topics in `dead_letters`, or else those of `topics` that are named like a dead-letter topic."""
        if self.dead_letters is not None:
            return self.dead_letters
        return tuple(name for name in topics if re.search(r"(?i)(dlq|dlt|dead.?letters?)$", name))
