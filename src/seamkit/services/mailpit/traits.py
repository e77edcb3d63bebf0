"""How seamkit recognises a project that sends mail, and what `seamkit init` proposes for it."""

import re
from typing import TYPE_CHECKING

from seamkit.spi.traits import URL_ENDING, Traits

if TYPE_CHECKING:
    from seamkit.spi.draft import Draft

_MAIL = r"(SMTP|E?MAIL(ER)?|MAILPIT|MAILHOG)"

TRAITS = Traits(
    drivers=("smtplib", "aiosmtplib"),
    connects=r"SMTP(_SSL)?|send",
    requirements=r"(aio)?smtplib|fastapi-mail|flask-mail(man)?|emails|yagmail|redmail",
    images=r"mailpit|mailhog|maildev|mailcatcher|smtp4dev",
    schemes={"smtp": 25},
    usual_ports=(1025, 587),
    code_signs=r"\bsmtplib\.SMTP\(|\bfrom smtplib import .*\bSMTP\b",
    variables={
        rf"MAILPIT(_API|_HTTP|_WEB|_BASE)?_{URL_ENDING}": "{api_url}",
        rf"(SMTP|E?MAIL(ER)?)_{URL_ENDING}": "{url}",
        rf"{_MAIL}_(HOST|HOSTNAME|SERVER)": "{host}",
        rf"{_MAIL}_PORT": "{port}",
    },
    usual_exports={"SMTP_HOST": "{host}", "SMTP_PORT": "{port}"},
    nix_packages=("mailpit",),
    proposer="seamkit.services.mailpit.traits:propose",
)

_API_PORT = 8025
_READS_MAIL = "IMAP|POP3?_"


def propose(draft: "Draft") -> list["Draft"]:
    """Leave out the variables for reading mail by IMAP or POP, and add the address of the HTTP API."""
    draft.table.pop("server", None)  # Mailpit is always dedicated.
    draft.exports = {name: value for name, value in draft.exports.items() if not re.search(_READS_MAIL, name)}
    _propose_api_address(draft)
    if draft.servers and not draft.servers[0].matches("mailpit"):
        where = draft.servers[0].where
        draft.note(f"Mailpit takes the place of the mail catcher of {where}. Its HTTP API differs.")
    return [draft]


def _propose_api_address(draft: "Draft") -> None:
    """Lead a suite that reads its mail catcher over HTTP to the lease, by a variable or a fixed port."""
    published = (server.ports.get(_API_PORT) for server in draft.servers)
    port = next(filter(None, published), _API_PORT)
    api = rf"http://(localhost|127\.0\.0\.1|mailpit):{port}"
    for name, variables in draft.values.items():
        for variable in variables:
            if found := re.match(api, variable.value):
                path = variable.value[found.end() :].replace("{", "{{").replace("}", "}}")
                draft.export(name, "{api_url}" + path, variable.where)
                break
    if any("{api_url}" in template for template in draft.exports.values()):
        return
    if where := draft.files.first(api, draft.files.test_code):
        draft.set("local_api_port", port, where)
        if "local_port" not in draft.table:
            draft.set("local_port", 1025, where)
