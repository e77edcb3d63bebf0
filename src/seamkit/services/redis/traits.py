"""How to recognise Redis in a project."""

from seamkit.spi.traits import URL_ENDING, Traits

TRAITS = Traits(
    drivers=("redis", "valkey", "aioredis"),
    connects=r"(Strict)?(Redis|Valkey)(Cluster)?",
    stand_ins=("fakeredis", "mockredis"),
    requirements=r"(aio|django-|types-)?redis|valkey|a?rq|\[redis\]",
    images=r"redis(-stack.*)?|valkey",
    schemes={"redis": 6379, "rediss": 6379},
    socket_files=("/run/redis/redis-server.sock", "/run/redis/redis.sock", "/tmp/redis.sock"),
    # A host and a port alone would lead past the lease's own database and password.
    variables={rf"(REDIS|VALKEY)(_\w+)?_{URL_ENDING}": "{url}"},
    usual_exports={"REDIS_URL": "{url}"},
    nix_packages=("redis",),
    dedicated_variables={
        r"(REDIS|VALKEY)(_\w+)?_(HOST|HOSTNAME|SERVER)": "{host}",
        r"(REDIS|VALKEY)(_\w+)?_PORT": "{port}",
        r"(REDIS|VALKEY)(_\w+)?_PASS(WORD)?": "{password}",
    },
    image_login={"REDIS_PASSWORD": "password"},
    default_login={"password": ""},
    password_option="--requirepass",
    # A lease is one plain server. Set to its address, such a variable would switch on tests that cannot pass.
    unserved_variables=(r"(REDIS|VALKEY)_(\w+_)?(CLUSTER|SENTINEL)",),
)
