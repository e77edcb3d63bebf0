import random
import smtplib
import ssl
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from email.message import EmailMessage
from pathlib import Path

import pytest
import yaml

from seamkit import ConfigError, OracleTimeout
from seamkit.config.project import Project
from seamkit.network.http import HttpClient
from seamkit.runtime.run import Run
from seamkit.services import mailpit
from seamkit.services.mailpit.dialect import SmtpDialect
from support.leases import service

CHILD = """
import smtplib, ssl, sys
with smtplib.SMTP("127.0.0.1", int(sys.argv[1]), "localhost") as smtp:
    smtp.starttls(context=ssl.create_default_context(cafile=sys.argv[2]))
"""
WORKFLOW = """
    jobs:
      test:
        services:
          mail: { image: axllent/mailpit, ports: ["1025:1025", "8025:8025"] }
        steps: [{ run: pytest }]
"""
SUITE = """
    import json, smtplib
    from urllib.request import urlopen
    import pytest

    @pytest.mark.parametrize("word", ["a", "b"])
    def test_mail(word):
        with smtplib.SMTP("localhost", 1025) as smtp:
            smtp.sendmail("shop@example.com", "ann@example.com", f"Subject: {word}\\r\\n\\r\\n")
        with urlopen("http://localhost:8025/api/v1/messages") as reply:
            assert [each["Subject"] for each in json.load(reply)["messages"]] == [word]
"""


@contextmanager
def started(root, **table):
    with Run(Project.from_table(root, {"provider": "native", "services": {"mailpit": table}})) as run:
        yield run.lease("mailpit")


@pytest.fixture(scope="module")
def whole_server(tmp_path_factory):
    with started(tmp_path_factory.mktemp("mail"), faults=True) as lease:
        yield lease


@pytest.fixture
def lease(whole_server):
    yield whole_server
    whole_server.reset()


def connect(lease):
    return smtplib.SMTP(lease.host, lease.port, "localhost", timeout=60)


def send(lease, subject, to="ann@example.com"):
    with connect(lease) as smtp:
        smtp.sendmail("shop@example.com", to, f"Subject: {subject}\r\n\r\nHello")


def subjects(lease):
    return [each.subject for each in lease.messages()]


def test_a_message_is_read_as_it_was_written(lease):
    forwarded, written = EmailMessage(), EmailMessage()
    forwarded["Subject"] = "Inside"
    forwarded.set_content("old")
    headers = {"From": "Café <shop@example.com>", "To": '"Lee, Ann" <Ann@example.com>, bob@example.com'}
    for name, value in (
        headers | {"Cc": "cy@example.com", "Bcc": "di@example.com", "Subject": "Reçu ✓"}
    ).items():
        written[name] = value
    written.set_content("Voilà\n.\nend", charset="latin-1")
    written.add_alternative("<p>Voilà</p>", subtype="html")
    written.add_attachment(bytes(range(256)), "application", "pdf", filename="reçu.pdf")
    written.add_attachment("notes", filename="notes.txt")
    written.add_attachment(forwarded)
    with connect(lease) as smtp:
        smtp.login("anybody", "anything")
        smtp.send_message(written)

    seen = lease.wait_for_message(to="ann@EXAMPLE.com")
    assert (seen.subject, seen.text, seen.html) == ("Reçu ✓", "Voilà\n.\nend\n", "<p>Voilà</p>\n")
    assert (seen.sender, seen.to) == ("shop@example.com", ["Ann@example.com", "bob@example.com"])
    assert (seen.cc, seen.bcc) == (["cy@example.com"], ["di@example.com"])
    pdf, notes, inner = seen.attachments
    assert (pdf.filename, pdf.content_type, pdf.content) == ("reçu.pdf", "application/pdf", bytes(range(256)))
    assert (notes.filename, b"Subject: Inside" in inner.content) == ("notes.txt", True)
    assert lease.messages(to="di@example.com") == [seen]
    assert "attached: reçu.pdf (256 bytes)" in lease.evidence()["messages"]


def test_a_wait_that_fails_shows_what_did_arrive(lease):
    send(lease, "Welcome", "joann@example.com")
    with pytest.raises(OracleTimeout, match=r"(?s)a message to ann@example.com.*'Welcome'.*joann@"):
        lease.wait_for_message(to="ann@example.com", timeout=0.05)
    send(lease, "Your code is 1")
    send(lease, "Your code is 2")
    assert lease.wait_for_message(subject="code").subject == "Your code is 2"


def test_a_reset_deletes_more_than_a_page_and_tells_an_idle_lease(lease):
    with connect(lease) as smtp:
        for number in range(60):
            smtp.sendmail("shop@example.com", "ann@example.com", f"Subject: {number}\r\n\r\n")
    assert subjects(lease) == [str(number) for number in range(60)]
    assert [lease.activity(), lease.activity()] == ["written", "none"]
    lease.reset()
    assert (lease.activity(), lease.messages(), lease.activity()) == ("none", [], "read")
    send(lease, "gone again")
    with HttpClient(lease.api_url) as api:
        api.request("DELETE", "/api/v1/messages")
    lease.evidence()
    assert [lease.activity(), lease.activity()] == ["read", "none"]


def test_an_address_that_is_not_ascii_is_read_and_matched(lease):
    message = EmailMessage()
    message["From"], message["To"] = "Café <café@example.com>", "Zoë <zoë@example.com>"
    message["Cc"], message["Bcc"] = "ann@xn--bcher-kva.example", "用户@例子.example"
    with connect(lease) as smtp:
        smtp.send_message(message)
    seen = lease.wait_for_message(to="ZOE\u0308@example.com")
    assert (seen.sender, seen.to, seen.bcc) == (
        "café@example.com",
        ["zoë@example.com"],
        ["用户@例子.example"],
    )
    assert lease.messages(to="ann@bücher.example") == lease.messages(to="用户@例子.example") == [seen]
    assert lease.messages(to="zoe@example.com") == []


def everything(api):
    """All that the API shows, but for the ids and times, which Mailpit chooses."""
    listed = api.request("GET", "/api/v1/messages?limit=0").json()
    found = [listed["tags"], listed["unread"]]
    for entry in listed["messages"]:
        headers = api.request("GET", f"/api/v1/message/{entry['ID']}/headers").json()
        headers["Received"] = len(headers.get("Received", ()))
        found.append([headers, *(entry[key] for key in ("Read", "Tags", "From", "To", "Bcc", "Snippet"))])
    return found


def write_at_random(rng, lease, api):
    for _ in range(6):
        ids = [entry["ID"] for entry in api.request("GET", "/api/v1/messages").json()["messages"]]
        chosen, word = rng.choice(ids or ["none"]), rng.choice(["red", "green"])
        if rng.random() < 0.5:
            message = EmailMessage()
            message["From"], message["Subject"] = rng.choice(["shop@example.com", "café@example.com"]), word
            message[rng.choice(["To", "Bcc"])] = rng.choice(["ann@example.com", "zoë+news@example.com"])
            message.set_content(f"{word}\n.\nend")
            with connect(lease) as smtp:
                smtp.send_message(message)
            continue
        method, path, body = rng.choice(
            [
                ("GET", f"message/{chosen}", None),  # which marks it as read
                ("PUT", "messages", {"IDs": [chosen], "Read": rng.random() < 0.5}),
                ("PUT", "tags", {"IDs": [chosen], "Tags": [word]}),
                ("PUT", f"tags/{word}", {"Name": "blue"}),
                ("DELETE", f"tags/{word}", None),
                ("DELETE", "messages", {"IDs": [chosen]}),
            ]
        )
        api.request(method, f"/api/v1/{path}", json=body)


@pytest.mark.parametrize("programs", [6, pytest.param(200, marks=pytest.mark.soak)])
def test_a_reset_undoes_any_program_of_writes(lease, programs):
    with HttpClient(lease.api_url) as api:
        for seed in range(programs):
            rng, dumps = random.Random(seed), [everything(api)]
            for _ in range(2):
                write_at_random(rng, lease, api)
                assert lease.activity() == "written" or everything(api) == dumps[-1]
                lease.checkpoint()
                dumps.append(everything(api))
            while dumps:
                write_at_random(rng, lease, api)
                lease.reset()
                assert (everything(api), lease.activity()) == (dumps.pop(), "none"), f"seed {seed}"
                lease.drop_checkpoint()


def test_a_wide_fixtures_messages_come_back_after_a_test_deletes_them(lease):
    for subject in ("session", "module"):
        send(lease, subject)
        lease.checkpoint()
    with HttpClient(lease.api_url) as api:
        api.request("DELETE", "/api/v1/messages")
    send(lease, "test")
    for expected in (["session", "module"], ["session"]):
        lease.reset()
        assert [each.subject for each in lease.messages(to="ann@example.com")] == expected
        lease.drop_checkpoint()


def test_messages_and_the_certificate_outlast_a_restart(lease):
    send(lease, "before")
    lease.restart()
    context = ssl.create_default_context()
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with smtplib.SMTP("localhost", lease.port, "localhost") as smtp:
        smtp.starttls(context=context)
        smtp.sendmail("shop@example.com", "ann@example.com", "Subject: after\r\n\r\n")
    assert subjects(lease) == ["before", "after"]
    subprocess.run([sys.executable, "-c", CHILD, str(lease.port), lease.certificate_file], check=True)


def test_the_lost_reply_is_that_of_the_message(lease):
    with lease.network.lose_reply(), pytest.raises(smtplib.SMTPServerDisconnected):
        send(lease, "once")
    assert subjects(lease) == ["once"]


def test_messages_are_found_however_their_bytes_are_split():
    sent = b"EHLO a\r\nMAIL FROM:<a@b>\r\nRCPT TO:<c@d>\r\ndata\r\nRCPT x\r\n..\r\n.\r\nQUIT\r\n"
    for size in (1, 3, len(sent)):
        dialect = SmtpDialect()
        names = [name for at in range(0, len(sent), size) for name in dialect.requests(sent[at : at + size])]
        assert names == ["a message to c@d"]


def test_starttls_can_be_turned_off(tmp_path):
    with started(tmp_path, starttls=False) as lease, connect(lease) as smtp:
        smtp.ehlo()
        assert (smtp.has_extn("starttls"), smtp.has_extn("auth"), lease.certificate_file) == (False, True, "")


def test_what_cannot_work_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="needs a local_port too"):
        service(tmp_path, "mailpit", local_api_port=8025)
    with pytest.raises(ConfigError, match="dedicated"):
        service(tmp_path, "mailpit", server="shared")
    monkeypatch.setitem(sys.modules, "cryptography", None)
    assert service(tmp_path, "mailpit").compose_profile().overrides == {}
    with pytest.raises(ConfigError, match=r"(?s)starttls = true.*pip install .*cryptography"):
        service(tmp_path, "mailpit", starttls=True).check()


def test_it_neither_relays_nor_looks_anything_up_on_either_provider(lease):
    with HttpClient(lease.api_url) as api:
        assert api.request("GET", "/api/v1/info").json()["LatestVersion"] == "disabled"
        assert not api.request("GET", "/api/v1/webui").json()["MessageRelay"]["Enabled"]
    send(lease, "unknown client")
    assert "(unknown [127.0.0.1])" in lease.wait_for_message().email["Received"]
    shipped = yaml.safe_load((Path(__file__).parents[2] / "compose/mailpit.yaml").read_text())
    assert shipped["services"]["mailpit"]["environment"].items() >= mailpit.SETTINGS.items()


def proposed(project):
    project.configure('[project]\nname = "shop"\nversion = "1"\n')
    assert project.cli("init").ret == 0
    return tomllib.loads((project.root / "pyproject.toml").read_text())["tool"]["seamkit"]["services"][
        "mailpit"
    ]


@pytest.mark.slow
def test_a_suite_with_both_ports_written_in_passes_unchanged(project):
    project.write(".github/workflows/ci.yml", WORKFLOW)
    project.write("tests/test_mail.py", SUITE)
    assert proposed(project).items() >= {"local_port": 1025, "local_api_port": 8025}.items()
    project.pytest().assert_outcomes(passed=2)
    project.cli("doctor").stdout.fnmatch_lines(["*mailpit*native: *one for each worker*"])


def test_init_exports_what_the_project_reads(project):
    names = ("EMAIL_HOST", "EMAIL_PORT", "EMAIL_HOST_USER", "IMAP_MAIL_HOST")
    reads = "".join(f'os.getenv("{name}")\n' for name in names)
    project.write("app.py", f'import os, smtplib\n{reads}smtplib.SMTP(os.getenv("EMAIL_HOST"))\n')
    project.write("tests/test_app.py", 'import os\nos.getenv("INBOX", "http://localhost:8025/api/v1")')
    assert proposed(project) == {
        "export": {"EMAIL_HOST": "{host}", "EMAIL_PORT": "{port}", "INBOX": "{api_url}/api/v1"}
    }
