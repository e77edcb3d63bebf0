import json

import pytest

from seamkit import SeamkitError
from seamkit.core.credentials import is_secret_name, with_column_names
from seamkit.core.redaction import (
    Masker,
    forget_recognised,
    mask_secrets,
    presentable,
    redact,
    register_secret,
)
from seamkit.core.terminal import json_without_commands, printable


@pytest.fixture(autouse=True)
def nothing_recognised():
    forget_recognised()


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:hunter2@db:5432/x",
        "redis://:hunter2@db",
        "redis://:a/hunter2=@db",
        "postgresql://me:p@hunter2@db/x",
        "host=db password=hunter2 user=me",
        "Authorization: Bearer hunter2",
        '{"api_key": "hunter2"}',
        "https://s3/x?X-Amz-Signature=hunter2&a=1",
        "ALTER ROLE app PASSWORD 'hunter2'",
        "update users set (api_key, email) = ('hunter2', 'a') where id = 1",
        "update users set (email, api_key) = ($1, $2)\nDETAIL:  Parameters: $1 = 'a', $2 = 'hunter2'",
    ],
)
def test_credentials_are_masked(text):
    assert "hunter2" not in redact(text)
    assert "hunter2" not in str(SeamkitError("CODE", text, text, text))


def test_a_registered_secret_is_masked_unless_it_is_an_ordinary_word():
    register_secret("a-long-registered-secret")
    register_secret("postgres")
    assert mask_secrets("postgres got a-long-registered-secret, token=mine") == "postgres got ***, token=mine"


def test_ordinary_text_is_left_alone():
    text = "GET http://127.0.0.1:8080/a/b@c failed: password authentication failed"
    assert redact(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "POST /a\n    X-Auth-Token: hunter2\n    Accept: shown",
        "    Api-Key: hunter2\nshown",
        "    Ocp-Apim-Subscription-Key: hunter2\nshown",
        "Set-Cookie: a=hunter2; b=hunter2\nshown",
        "{'X-Api-Key': ['hunter2'], 'a': 'shown'}",
        '{"client_secret" : "a hunter2 \\" hunter2", "a": "shown"}',
        '"{\\"refreshToken\\": \\"hunter2\\", \\"a\\": \\"shown\\"}"',
        "grant_type=shown&client_secret=hunter2",
        "<user>shown</user><Password>hunter2</Password>",
        'name="api_key"\r\n\r\nhunter2\r\n--shown',
        "update shown set \"password_hash\" = 'it''s hunter2' where id = 1",
        "REPLACE LOW_PRIORITY `d`.`t` (`a`, `pwd`) VALUE ('shown\\'s', _binary'it\\'s hunter2')",
        "insert t (a, pwd) values row('shown', \"hunter2\"), row('c:\\', 'hunter2')",
        "create user shown identified by 'hunter2'",
        "insert into t (a, pwd, b) values (lower('shown'), crypt('hunter2', 1), 2), (1, 'hunter2', 3) x",
        "insert into t (a, token) values ($1, $2), (1, $3)\nparameters: $1 = 'shown', $2 = 'hunter2'",
        "update t set a = $1, secret = $2\nDETAIL:  Parameters: $1 = 'shown', $2 = 'hunter2'",
        "GET /shown?key=hunter2hunter2&sig=hunter2&user%5Bpassword%5D=hunter2",
        "X-Partner-Key: hunter2\nX-Hub-Signature-256: hunter2\nX-Idempotency-Key: shown",
        '{"api_keys": ["a", "hunter2"], "token": {"value": "hunter2"}, "auth": "hunter2", "a": "shown"}',
        '[{"name": "X-Token", "value": "hunter2"}, ["shown", "Basic hunter2hunter2"]]',
        '<wsse:Password Type="shown">hunter2</wsse:Password><apiKey><![CDATA[hunter2]]></apiKey>',
        "update shown set password = crypt('hunter2', 1) where token in ('hunter2')",
        "shown where token in ($1::text, $2)\nparameters: $1 = 'hunter2', $2 = 'hunter2'",
        "insert into t (pwd) values ('hunter2hunter2')\nDETAIL:  Failing row contains (hunter2hunter2) shown",
        "DETAIL:  Key (token)=(hunter2) shown",
        "user:reset_token:hunter2hunter2 (shown, ttl 60)",
        "https://hunter2hunter2@shown.example/",
        "shown eyJhbGciOiJub25lIn0.hunter2hunter2.",
        "shown\n-----BEGIN PRIVATE KEY-----\n" + "hunter2" * 9,
    ],
)
def test_a_credential_is_masked_in_any_form_and_the_rest_is_shown(text):
    assert "hunter2" not in redact(text)
    assert "shown" in redact(text)


@pytest.mark.parametrize(
    "text",
    [
        '{"token_type": "bearer", "max_tokens": 5, "key": "orders/1", "password": ""}',
        "invalid token: expected a comma",
        "    Idempotency-Key: 42",
        "insert into t (a, b) values ('x', 'y'); select password from t where a = 'x'",
        "insert into t (a, token) values ('x', null)",
        "token = fetch()",
        "basic authentication failed for ?key=orders",
    ],
)
def test_what_only_resembles_a_credential_is_shown(text):
    assert redact(text) == text


@pytest.mark.parametrize("start", ["\n", "\n \t", "\r", "\r\n", "\x0b", "\x85", "\u2028", "\n\u00a0"])
def test_users_text_cannot_begin_a_ci_command(start):
    text = f"key{start}::error::broken ##[group]x \x1b[31m"
    for shown in (presentable({"keys": text})["keys"], str(SeamkitError("CODE", text, text))):
        assert not any(line.lstrip().startswith("::") for line in shown.splitlines())
        assert "##[" not in shown
        assert "\x1b" not in shown
        assert "error::broken" in shown


def test_a_credential_that_one_exhibit_names_is_masked_in_the_others():
    shown = presentable({"requests": "X-Token: a-long-credential", "log": "refused a-long-credential"})
    assert shown == {"requests": "X-Token: ***", "log": "refused ***"}


@pytest.mark.parametrize(
    ("evidence", "text", "shown"),
    [
        ("token=hush-4f9a1c77e2b8", "args = [1, 'hush-4f9a1c77e2b8']", "args = [1, '***']"),
        ("token=hush-4f9a1c77e2b8", "'hush-4...e2b8' == ...", "'***...***' == ..."),
        ("token=hush-4f9a1c77e2b8", "...- ush-4f9a1c77", "...- ***"),
        ("password=hunter2", "as hunter2, not hunter22\\nhunter2", "as ***, not hunter22\\n***"),
        ('{"cvv": "123"}', "line 123: cvv = '123'", "line 123: cvv = '***'"),
        ("password = 'it''s'", '"it\'s"', '"***"'),
        ("pwd=p%C3%A4ss", "päss b'p\\xc3\\xa4ss' p\\u00e4ss", "*** b'***' ***"),
        ('pwd: "a\\qb"', "'a\\\\qb'", "'***'"),
        ("Authorization: Basic c2hvcDpodW50ZXIy", "auth = ('shop', 'hunter2')", "auth = ('shop', '***')"),
        ("Authorization: Bearer t-1", "token = 't-1'", "token = '***'"),
        ("redis://me:hunter2@db", "sent hunter2", "sent ***"),
        ("postgresql://postgres:postgres@db token=None", "postgres = None", "postgres = None"),
    ],
)
def test_a_recognised_value_is_masked_however_it_is_written_until_the_next_test(evidence, text, shown):
    redact(evidence)
    assert Masker().mask(text) == shown
    forget_recognised()
    assert Masker().mask(text) == text


def test_an_insert_with_no_columns_gets_those_of_its_table():
    columns = {'"my accounts"': ["id", "api_token"]}
    text = "INSERT INTO \"my accounts\" VALUES (1, 'hunter2'); replace into other values ('shown')"
    assert redact(with_column_names(text, lambda table: columns.get(table, []))) == (
        "INSERT INTO \"my accounts\" (id, api_token) VALUES (1, '***'); replace into other values ('shown')"
    )


def test_which_names_are_secret():
    names = ["private_key", "user[password]", "header X-Api-Key", "token_type", "Idempotency-Key"]
    assert [name for name in names if is_secret_name(name)] == names[:3]


def test_one_line_and_json_hold_no_command_either():
    assert printable("a\n##[group]") == "a\\n##\\[group]"
    shown = json_without_commands(json.dumps("##[group]"))
    assert ("##[" in shown, json.loads(shown)) == (False, "##[group]")
