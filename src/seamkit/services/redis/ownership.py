"""Claims a numbered database of a server that others use too, and reaps the claims of dead runs.

- Only a database that is empty, and that nobody is connected to, is claimed. Database 0 never is.
- A claim is a field of the hash `seamkit:claims`. That hash has a database to itself, because tests would see
  it in theirs. The claimant also keeps a named connection open, which is its lock.
- Once the claimant is dead, anyone may take its database for a free one. So a reaper deletes only the keys in
  the inventory, which is a list of digests of keys and values that is taken at the moment of death.
"""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from redis import ResponseError

from seamkit.core.errors import SeamkitError
from seamkit.services.redis.admin import auth_arguments, encode_command, open_socket
from seamkit.spi import Owner
from seamkit.spi.owner import Resource, reap_abandoned

# Scripts run atomically, and their SELECT ends with them.
_FIND_CLAIMS = """
local count, claims_db = 0, nil
while redis.pcall('SELECT', count).ok do
    if redis.call('EXISTS', 'seamkit:claims') == 1 then claims_db = count end
    count = count + 1
end
"""
# Claims a database for the mark ARGV[1], avoiding those in the other arguments.
# Returns its number, or else minus the number of databases.
_CLAIM = f"""{_FIND_CLAIMS}
local busy = {{}}
for i = 2, #ARGV do busy[tonumber(ARGV[i])] = true end
for db = count - 1, 1, -1 do
    redis.call('SELECT', db)
    if not busy[db] and redis.call('DBSIZE') == 0 then
        if claims_db then
            redis.call('SELECT', claims_db)
            if redis.call('HSETNX', 'seamkit:claims', db, ARGV[1]) == 1 then return db end
        else
            claims_db = db
        end
    end
end
return -count
"""
_LIST = f"""{_FIND_CLAIMS}
if not claims_db then return {{}} end
redis.call('SELECT', claims_db)
return redis.call('HGETALL', 'seamkit:claims')
"""
# Goes on only if the database ARGV[1] is still claimed with the mark ARGV[2].
_IF_CLAIMED = f"""{_FIND_CLAIMS}
if not claims_db then return 0 end
redis.call('SELECT', claims_db)
if redis.call('HGET', 'seamkit:claims', ARGV[1]) ~= ARGV[2] then return 0 end
local inventory = ARGV[1] .. ':inventory'
local function digest(key) return redis.sha1hex(redis.sha1hex(key) .. (redis.call('DUMP', key) or '')) end
"""
_RELEASE = f"""{_IF_CLAIMED}
redis.call('HDEL', 'seamkit:claims', ARGV[1], inventory)
redis.call('SELECT', ARGV[1])
redis.call('FLUSHDB')
return 0
"""
_TAKE_INVENTORY = f"""{_IF_CLAIMED}
redis.call('SELECT', ARGV[1])
local digests = redis.call('KEYS', '*')
for i, key in ipairs(digests) do digests[i] = digest(key) end
redis.call('SELECT', claims_db)
return redis.call('HSET', 'seamkit:claims', inventory, table.concat(digests, ' '))
"""
# Returns how many keys stay. Where ARGV[3] is 0, it only counts.
_REAP = f"""{_IF_CLAIMED}
local listed, staying, acting = {{}}, 0, ARGV[3] == '1'
for hash in string.gmatch(redis.call('HGET', 'seamkit:claims', inventory) or '', '%x+') do
    listed[hash] = true
end
if acting then redis.call('HDEL', 'seamkit:claims', ARGV[1], inventory) end
redis.call('SELECT', ARGV[1])
if not next(listed) then return redis.call('DBSIZE') end
for _, key in ipairs(redis.call('KEYS', '*')) do
    if not listed[digest(key)] then staying = staying + 1 elseif acting then redis.call('DEL', key) end
end
return staying
"""
# Database 0 is never leased, and the claims take one of the others.
_COUNT_FREE = """
local db, free = 1, -1
while redis.pcall('SELECT', db).ok do
    if redis.call('DBSIZE') == 0 or redis.call('EXISTS', 'seamkit:claims') == 1 then free = free + 1 end
    db = db + 1
end
return math.max(free, 0)
"""
_UNCLAIMED = f"""{_FIND_CLAIMS}
local found = {{}}
for db = 0, count - 1 do
    redis.call('SELECT', claims_db)
    local claimed = redis.call('HEXISTS', 'seamkit:claims', db) == 1
    redis.call('SELECT', db)
    if not claimed and redis.call('DBSIZE') > (db == claims_db and 1 or 0) then found[#found + 1] = db end
end
return found
"""
# The command travels in a variable, because anyone can read a command line. It has no password in it.
_WAIT_THEN_SEND = 'read -r _ || printf %s "$COMMAND"'


def lock_name(owner: Owner) -> str:
    """The client name of the connections that hold `owner`'s claim."""
    return owner.name("lock")


def user_name(owner: Owner, db: int) -> str:
    """The ACL user of `owner`'s tests, which lasts as long as the claim on `db`."""
    return owner.name(f"db{db}")


def filled_by_others(client: Any) -> list[int]:
    """The databases with keys that are no run's. The caller has a claim."""
    return list(client.eval(_UNCLAIMED, 0))


def claim(client: Any, owner: Owner, *, may_reap: bool, private: bool = False) -> int:
    """Claim a database that is empty and that nobody is connected to. `client` must carry the lock's name."""
    found = _try_to_claim(client, owner)
    if found <= 0 and may_reap and reap(client, private=private):
        found = _try_to_claim(client, owner)
    if found <= 0:
        raise SeamkitError(
            "INTEGRATION.REDIS.NO_FREE_DATABASE",
            f"none of the server's {-found} databases is both empty and unused",
            remedy="Each worker needs one, seamkit's claims take one, and 0 is never used. "
            "Raise `databases` in redis.conf, lower -n, or empty a database that a killed run left keys in.",
        )
    return found


def release(client: Any, db: int, owner: Owner) -> None:
    """Flush the database and give it up, if the claim is still `owner`'s."""
    _remove_user(client, db, owner)
    client.eval(_RELEASE, 0, db, owner.mark())


def reap(client: Any, *, dry_run: bool = False, private: bool = False) -> list[str]:
    """Give up the claims of dead owners, and delete the keys that are provably theirs.

    A `private` server ends with this run, so all of its keys are tests'.
    """
    remove = release if private else _release_inventoried
    resources = [
        Resource(f"database {db}", owner, partial(remove, client, db, owner), holds_claim=is_locked)
        for db, owner, is_locked in _claims(client)
    ]
    return reap_abandoned(resources, dry_run=dry_run)


def count_free(client: Any) -> int:
    """How many workers the server could take, once the dead are reaped. Only reads."""
    filled = client.info("keyspace")
    freed = [
        db
        for db, owner, is_locked in _claims(client)
        if owner.is_gone(holds_claim=is_locked)
        and f"db{db}" in filled
        and not client.eval(_REAP, 0, db, owner.mark(), 0)
    ]
    return int(client.eval(_COUNT_FREE, 0)) + len(freed)


@contextmanager
def inventory_if_killed(url: str, db: int, owner: Owner) -> Iterator[None]:
    """Have the inventory of `db` taken if this process ends inside the block.

    A shell holds a connection, waits for this process to end, and then sends one prepared command. Where that
    cannot be done, as over TLS, or the shell is killed too, a reaper leaves the keys alone.
    """
    # The connection has the lock's name, so that no reaper comes before the inventory.
    naming = ("CLIENT", "SETNAME", lock_name(owner))
    with ExitStack() as stack:
        if not url.startswith("rediss:"):
            with suppress(OSError), closing(open_socket(url, auth_arguments(url), naming)) as connection:
                shell = subprocess.Popen(
                    ["/bin/sh", "-c", _WAIT_THEN_SEND],
                    stdin=subprocess.PIPE,
                    stdout=connection.fileno(),
                    stderr=subprocess.DEVNULL,
                    env={"COMMAND": encode_command(("EVAL", _TAKE_INVENTORY, 0, db, owner.mark())).decode()},
                    start_new_session=True,
                )
                stack.callback(shell.communicate, b"\n")
        yield


def _release_inventoried(client: Any, db: int, owner: Owner) -> str | None:
    """Give up the claim, and delete the keys in its inventory. Returns words for the report if keys stay."""
    _remove_user(client, db, owner)
    if staying := client.eval(_REAP, 0, db, owner.mark(), 1):
        return f"the claim on database {db}, but not {staying} key(s) in it that may be yours"
    return None


def _claims(client: Any) -> list[tuple[int, Owner, bool]]:
    """Each claimed database, with its owner and whether that owner's lock is still connected."""
    # Claims first: a lock is taken before its claim, so this order never sees a claim without its lock.
    fields = client.eval(_LIST, 0)
    locks = {connection["name"] for connection in client.client_list()}
    return [
        (int(db), owner, lock_name(owner) in locks)
        for db, owner in zip(fields[::2], map(Owner.from_mark, fields[1::2]), strict=True)
        if owner
    ]


def _remove_user(client: Any, db: int, owner: Owner) -> None:
    with suppress(ResponseError):  # A login without this right has made no user.
        client.execute_command("ACL", "DELUSER", user_name(owner, db))


def _try_to_claim(client: Any, owner: Owner) -> int:
    busy = {connection["db"] for connection in client.client_list()}
    return int(client.eval(_CLAIM, 0, owner.mark(), *busy))
