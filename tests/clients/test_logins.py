"""Every common driver logs in to every server, at the address that a test gets, and leaves its name there."""

import asyncio
import os
import smtplib
from contextlib import closing
from email.message import EmailMessage
from importlib import import_module
from io import BytesIO

import pytest

from seamkit.config.project import Project
from seamkit.network.http import HttpClient
from seamkit.runtime.run import Run
from support.leases import open_lease

VISITS = {"migrations": {"sql": "create table visits (driver varchar(20))"}}
TABLES = {"postgres": VISITS, "mysql": VISITS, "kafka": {"topics": ["visits"]}}


def insert(name):
    return f"insert into visits values ('{name}')"


def login(lease, database="database"):
    parts = {"host": lease.host, "port": lease.port, "user": lease.user, "password": lease.password}
    return parts | {database: lease.database}


def through_dbapi(lease, *drivers):
    for name in drivers:
        keyword = "dbname" if name == "psycopg" else "database"
        with closing(import_module(name).connect(**login(lease, keyword))) as connection:
            connection.cursor().execute(insert(name))
            connection.commit()


async def postgres(lease):
    through_dbapi(lease, "psycopg", "psycopg2", "pg8000")
    connection = await import_module("asyncpg").connect(lease.url)
    await connection.execute(insert("asyncpg"))
    await connection.close()


async def mysql(lease):
    through_dbapi(lease, "pymysql", "mysql.connector")
    for name in ("aiomysql", "asyncmy"):
        connection = await import_module(name).connect(**login(lease, "db"), autocommit=True)
        async with connection.cursor() as cursor:
            await cursor.execute(insert(name))
        await connection.ensure_closed()


async def redis(lease):
    for name in ("redis", "valkey"):
        for protocol in (2, 3):
            with import_module(name).from_url(lease.url, protocol=protocol) as client:
                client.sadd("visits", f"{name}{protocol}")
    async with import_module("redis.asyncio").from_url(lease.url) as client:
        await client.sadd("visits", "redis.asyncio")


async def mongodb(lease):
    import pymongo
    from motor.motor_asyncio import AsyncIOMotorClient

    for mechanism in ("SCRAM-SHA-1", "SCRAM-SHA-256"):
        with pymongo.MongoClient(lease.url, authMechanism=mechanism) as client:
            client.get_database().visits.insert_one({"_id": mechanism})
    async with pymongo.AsyncMongoClient(lease.url) as client:
        await client.get_database().visits.insert_one({"_id": "pymongo.asynchronous"})
    with closing(AsyncIOMotorClient(lease.url)) as client:
        await client.get_database().visits.insert_one({"_id": "motor"})


async def rabbitmq(lease):
    import aio_pika
    import kombu
    import pika

    with pika.BlockingConnection(pika.URLParameters(lease.url)) as connection:
        connection.channel().queue_declare("pika")
    with kombu.Connection(lease.url) as connection:
        kombu.Queue("kombu")(connection).declare()
    async with await aio_pika.connect(lease.url) as connection:
        await (await connection.channel()).declare_queue("aio_pika")


async def kafka(lease):
    import aiokafka
    import confluent_kafka
    from kafka import KafkaProducer

    topic, servers = lease.topic("visits"), lease.bootstrap_servers
    producer = confluent_kafka.Producer({"bootstrap.servers": servers})
    producer.produce(topic, b"confluent_kafka")
    producer.flush()
    with closing(KafkaProducer(bootstrap_servers=servers)) as producer:
        producer.send(topic, b"kafka-python").get()
    async with aiokafka.AIOKafkaProducer(bootstrap_servers=servers) as producer:
        await producer.send_and_wait(topic, b"aiokafka")


async def mailpit(lease):
    def mail(subject):
        message = EmailMessage()
        message["From"], message["To"], message["Subject"] = "a@example.com", "b@example.com", subject
        return message

    with smtplib.SMTP(lease.host, lease.port, "localhost") as client:
        client.login("user", "password")
        client.send_message(mail("smtplib"))
    address = {"hostname": lease.host, "port": lease.port, "local_hostname": "localhost"}
    await import_module("aiosmtplib").send(
        mail("aiosmtplib"), **address, username="user", password="password"
    )


async def s3(lease):
    from minio import Minio

    lease.client.put_object(Bucket=lease.bucket, Key="boto3", Body=b"")
    keys = {"access_key": lease.access_key_id, "secret_key": lease.secret_access_key}
    client = Minio(f"{lease.host}:{lease.port}", **keys, secure=False)
    client.make_bucket(f"{lease.bucket}-more")  # It is given no region, and signs this for us-east-1.
    client.put_object(lease.bucket, "minio", BytesIO(), 0)


async def opensearch(lease):
    import opensearchpy

    with opensearchpy.OpenSearch(lease.url) as client:
        client.index(index="visits", body={"driver": "opensearchpy"})
    async with opensearchpy.AsyncOpenSearch(lease.url) as client:
        await client.index(index="visits", body={"driver": "opensearchpy.async"})


def queues(lease):
    with HttpClient(lease.management_url) as client:
        return [queue["name"] for queue in client.request("GET", f"/api/queues/{lease.vhost}").json()]


VISITORS = {
    "postgres": lambda lease: [name for (name,) in lease.committed("select * from visits")],
    "mysql": lambda lease: [name for (name,) in lease.committed("select * from visits")],
    "redis": lambda lease: [name.decode() for name in lease.client.smembers("visits")],
    "mongodb": lambda lease: [document["_id"] for document in lease.documents("visits")],
    "rabbitmq": queues,
    "kafka": lambda lease: [record.value.decode() for record in lease.records("visits")],
    "mailpit": lambda lease: [message.subject for message in lease.messages()],
    "s3": lambda lease: lease.keys(),
    "opensearch": lambda lease: [document["driver"] for document in lease.documents("visits")],
}
DRIVERS = {
    "postgres": {
        "python": "psycopg psycopg2 pg8000 asyncpg",
        "go": "lib-pq pgx",
        "node": "pg postgres.js",
        "java": "pgjdbc",
    },
    "mysql": {
        "python": "pymysql mysql.connector aiomysql asyncmy",
        "go": "go-sql-driver",
        "node": "mysql2 mariadb-node",
        "java": "connector-j mariadb-java",
    },
    "redis": {
        "python": "redis2 redis3 valkey2 valkey3 redis.asyncio",
        "go": "go-redis",
        "node": "ioredis node-redis",
        "java": "jedis",
    },
    "mongodb": {
        "python": "SCRAM-SHA-1 SCRAM-SHA-256 pymongo.asynchronous motor",
        "go": "mongo-go",
        "node": "mongo-node",
        "java": "mongo-java",
    },
    "rabbitmq": {
        "python": "pika kombu aio_pika",
        "go": "amqp091-go",
        "node": "amqplib",
        "java": "amqp-client",
    },
    "kafka": {"python": "confluent_kafka kafka-python aiokafka", "node": "kafkajs", "java": "kafka-clients"},
    "mailpit": {"python": "smtplib aiosmtplib", "node": "nodemailer"},
    "s3": {"python": "boto3 minio"},
    "opensearch": {"python": "opensearchpy opensearchpy.async"},
}
#: These share the session's servers. Each of the others starts one.
SHARED = ("postgres", "mysql", "redis", "mongodb", "rabbitmq", "kafka", "s3")


@pytest.fixture
def lease(kind, servers, tmp_path):
    if kind in SHARED:
        with closing(open_lease(servers(kind), tmp_path, kind, **TABLES.get(kind, {}))) as made:
            yield made
    else:
        services = {kind: {"startup_timeout": 300}}
        with Run(Project.from_table(tmp_path, {"provider": "native", "services": services})) as run:
            yield run.lease(kind)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "language"), [(kind, language) for kind in DRIVERS for language in DRIVERS[kind]]
)
def test_each_driver_logs_in(lease, kind, language, run_program):
    if language == "python":
        asyncio.run(globals()[kind](lease))
    else:
        env = {"TOPIC": lease.topic("visits")} if kind == "kafka" else {}
        env |= {"NODE_EXTRA_CA_CERTS": lease.certificate_file} if kind == "mailpit" else {}
        run_program(f"login-{language}", kind, lease.url, env=os.environ | env)
    assert sorted(VISITORS[kind](lease)) == sorted(DRIVERS[kind][language].split())
    if kind in ("rabbitmq", "opensearch"):  # Here because these servers are slow to start.
        lease.reset()
        assert lease.removed == set(DRIVERS[kind][language].split() if kind == "rabbitmq" else ["visits"])


def test_postgres_stores_passwords_with_the_usual_rounds(servers, tmp_path):
    with closing(open_lease(servers("postgres"), tmp_path, "postgres")) as lease:
        [(stored,)] = lease.rows("select rolpassword from pg_authid where rolname = current_user")
    assert stored.startswith("SCRAM-SHA-256$4096:")


@pytest.mark.parametrize("driver", ["mysql.connector", "mysql.connector pure", "aiomysql", "asyncmy"])
@pytest.mark.filterwarnings("ignore:.*ERR_MYSQL_LEFT_OPEN")
def test_a_reset_repairs_each_mysql_drivers_connection_in_place(servers, tmp_path, driver):
    name, _, pure = driver.partition(" ")
    if driver == "mysql.connector" and not import_module(name).HAVE_CEXT:
        pytest.skip("its C extension needs a newer OpenSSL than the one that Python has loaded")
    with (
        closing(open_lease(servers("mysql"), tmp_path, "mysql", **VISITS)) as lease,
        asyncio.Runner() as runner,
    ):
        if name == "mysql.connector":
            connection = import_module(name).connect(**login(lease), use_pure=bool(pure))
        else:

            async def connect():
                return await import_module(name).connect(**login(lease, "db"))

            connection = runner.run(connect())

        async def send_async(sql):
            async with connection.cursor() as cursor:
                await cursor.execute(sql)
                return await cursor.fetchall()

        def send(sql):
            if name != "mysql.connector":
                return list(runner.run(send_async(sql)))
            with connection.cursor() as cursor:
                cursor.execute(sql)
                return cursor.fetchall()

        question = "select connection_id(), @@time_zone, @mine, count(*) from visits"
        before = send(question)
        send("commit")
        lease.adopt_clients()
        send("set time_zone = '+05:00', @mine = 1")
        send(insert(name))
        lease.reset()
        assert send(question) == before
        connection.close()
