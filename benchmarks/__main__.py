import argparse

from benchmarks import (
    existing_suites,
    faults,
    five_services,
    large_databases,
    many_tests,
    mongodb_mailpit,
    mysql,
    one_test,
    opensearch,
    private_machine,
    rabbitmq,
    rehearsal,
    templates,
    venvs,
    wagtail,
)

GROUPS = {
    group.__name__: group
    for group in (
        many_tests.adopted,
        many_tests.isolation,
        one_test.cold,
        one_test.warm,
        five_services.five_cold,
        five_services.five_reset,
        one_test.unconfigured,
        one_test.loading,
        private_machine.sealed_cold,
        existing_suites.idle,
        wagtail.django_commits,
        wagtail.cached_wagtail,
        templates.second_cold,
        large_databases.large_seed,
        large_databases.many_tables,
        mysql.mysql_reset,
        mysql.mysql_cold,
        mongodb_mailpit.mongodb_reset,
        mongodb_mailpit.mongodb_cold,
        mongodb_mailpit.mailpit_reset,
        mongodb_mailpit.mailpit_cold,
        faults.relay,
        faults.sweep,
        rehearsal.overhead,
        opensearch.opensearch_start,
        opensearch.opensearch_reset,
        rabbitmq.rabbitmq_start,
        rabbitmq.rabbitmq_reset,
        many_tests.growth,
        many_tests.retention,
    )
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"default: all of {', '.join(GROUPS)}")
parser.add_argument("--rounds", type=int, default=5, help="timed rounds; short laps get a multiple of it")
options = parser.parse_args()
if unknown := set(options.groups) - set(GROUPS):
    parser.error(f"no such group: {', '.join(unknown)}")

venvs.prepare()
print("| Work | seamkit | Beside |\n|---|---|---|")
for name in options.groups or GROUPS:
    for comparison in GROUPS[name](options.rounds):
        print(comparison.row(), flush=True)
