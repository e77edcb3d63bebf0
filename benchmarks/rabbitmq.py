"""How long RabbitMQ takes to start, and a reset beside remaking the virtual host."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import pika

from benchmarks.racing import Comparison, Contender
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.rabbitmq.admin import Management, path


def rabbitmq_start(rounds: int) -> Iterator[Comparison]:
    times = []
    for _ in range(rounds):
        with _run() as run:
            times.append(_timed(partial(run.lease, "rabbitmq")))
    yield Comparison("RabbitMQ: start and first lease", "", times, [])


def rabbitmq_reset(rounds: int) -> Iterator[Comparison]:
    """After a test that declared an exchange and two queues, and left ten messages in each."""
    with _run() as run, Management(run.server("rabbitmq")) as api:
        lease = run.lease("rabbitmq")

        def remake() -> None:
            api.call("DELETE", path("vhosts", "rival"))
            api.call("PUT", path("vhosts", "rival"), {})

        def lap(url: str, reset: Callable[[], None]) -> float:
            _small_test(url)
            return _timed(reset) * 1000

        remake()
        rival = run.server("rabbitmq").url.removesuffix("%2F") + "rival"
        for declared_by in ("the test", "a wide fixture"):
            laps = [(lap(lease.url, lease.reset), lap(rival, remake)) for _ in range(4 * rounds)]
            ours, theirs = zip(*laps, strict=True)
            work = f"RabbitMQ: a reset of queues that {declared_by} declared"
            yield Comparison(work, "remaking the virtual host", ours, theirs, "ms")
            _small_test(lease.url, messages=0)
            lease.checkpoint()


def _run() -> Run:
    folder = Contender("rabbitmq", "seamkit", {}).folder
    return Run(Project.from_table(folder, {"provider": "native", "services": {"rabbitmq": {}}}))


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _small_test(url: str, messages: int = 10) -> None:
    with (
        warnings.catch_warnings(action="ignore"),
        pika.BlockingConnection(pika.URLParameters(url)) as connection,
    ):
        channel = connection.channel()
        channel.exchange_declare("events", "fanout")
        for queue in ("orders", "audit"):
            channel.queue_declare(queue, durable=True)
            channel.queue_bind(queue, "events")
        for _ in range(messages):
            channel.basic_publish("events", "", b"{}")
