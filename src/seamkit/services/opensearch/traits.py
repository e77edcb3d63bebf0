"""How seamkit recognises OpenSearch in a project, and what `seamkit init` proposes for it."""

from typing import TYPE_CHECKING

from seamkit.spi.traits import URL_ENDING, Traits

if TYPE_CHECKING:
    from seamkit.spi.draft import Draft

# Elasticsearch's own clients are left out: they refuse to talk to OpenSearch.
TRAITS = Traits(
    drivers=("opensearchpy", "opensearch_dsl"),
    connects=r"(Async)?OpenSearch|create_connection",
    stand_ins=("openmock",),
    requirements=r"opensearch-?py|(django-)?opensearch-dsl|\[opensearch\d?\]",
    images=r"opensearch",
    usual_ports=(9200,),
    variables={
        rf"OPEN_?SEARCH(_\w+)?_({URL_ENDING}S?|ENDPOINT|HOSTS)": "{url}",
        r"OPEN_?SEARCH_(HOST|HOSTNAME|SERVER)": "{host}",
        r"OPEN_?SEARCH_PORT": "{port}",
    },
    usual_exports={"OPENSEARCH_URL": "{url}"},
    nix_packages=("opensearch", "jre_headless"),
    proposer="seamkit.services.opensearch.traits:propose",
)

_ASKS_FOR_TLS = r"""\buse_ssl["']?\s*[=:]\s*True|https://[^\s"']*:9200"""


def propose(draft: "Draft") -> list["Draft"]:
    """Export a URL for a host variable that holds one, and warn of code that asks for TLS."""
    for name, template in draft.exports.items():
        if template == "{host}" and any("://" in variable.value for variable in draft.values.get(name, ())):
            draft.exports[name] = "{url}"
    files = draft.files
    if where := files.first(_ASKS_FOR_TLS, files.python):
        draft.note(f"{where} asks for TLS, but seamkit's OpenSearch speaks plain HTTP. Turn it off in tests.")
    return [draft]
