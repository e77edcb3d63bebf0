"""A race on each other kind of service, which is the service `it`. test_races.py runs one test at a time."""

import os
import smtplib
import sys
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import redis


def test_mongodb(it, race_sweep):
    from pymongo import MongoClient

    def count():
        seen = counters.find_one()["n"]
        counters.update_one({}, {"$set": {"n": seen + 1}})

    with MongoClient(it.url) as client:
        counters = client[it.database].counters
        counters.insert_one({"n": 0})
        found = [race.run(count, count) and counters.find_one()["n"] for race in race_sweep(it)]
    assert found == [2, 2, 1, 1, 1, 1]


def test_s3(it, race_sweep):
    import boto3

    def count():
        seen = client.get_object(Bucket=it.bucket, Key="n")["Body"].read()
        client.put_object(Bucket=it.bucket, Key="n", Body=seen + b"x")

    keys = {"aws_access_key_id": it.access_key_id, "aws_secret_access_key": it.secret_access_key}
    with closing(boto3.client("s3", it.region, endpoint_url=it.url, **keys)) as client:
        client.put_object(Bucket=it.bucket, Key="n", Body=b"x")
        assert [race.run(count, count) and len(it.read("n")) for race in race_sweep(it)] == [3, 3, 2, 2, 2, 2]


def test_mailpit(it, cache, race_sweep):
    def welcome():
        if not cache.client.get("welcomed"):
            with smtplib.SMTP(it.host, it.port, "localhost") as smtp:
                smtp.sendmail("shop@example.com", "ann@example.com", "Subject: Welcome\r\n\r\nHello")
            cache.client.set("welcomed", 1)

    found = [
        race.run(welcome, welcome) and len(it.messages()) for race in race_sweep(it, cache, preemptions=1)
    ]
    assert found == [1, 1, 2, 2, 2, 2]


def test_rabbitmq(it, cache, race_sweep):
    """A publish gets no reply, so its actor is already at its next request."""
    import pika

    def announce_too_early():
        producer.basic_publish("", "orders", b"7")
        cache.client.set("order", 7)

    def consume():
        return consumer.basic_get("orders", auto_ack=True)[2], cache.client.get("order")

    found = []
    with pika.BlockingConnection(pika.URLParameters(it.url)) as first:
        first.channel().queue_declare("orders", durable=True)
    for race in race_sweep(it, cache, preemptions=1):
        with (
            pika.BlockingConnection(pika.URLParameters(it.url)) as first,
            pika.BlockingConnection(pika.URLParameters(it.url)) as second,
        ):
            producer, consumer = first.channel(), second.channel()
            found.append(race.run(announce_too_early, consume)[1])
    assert found == [(b"7", b"7"), (None, None), (b"7", None), (None, b"7")]


def test_kafka(it, race_sweep):
    from confluent_kafka import Producer

    def send(letter):
        producer = Producer({"bootstrap.servers": it.bootstrap_servers, "log_level": 0})
        for _ in range(2):
            producer.produce(it.topics["orders"], letter, partition=0)
            producer.flush(60)

    found = [
        race.run(lambda: send(b"a"), lambda: send(b"b")) and b"".join(r.value for r in it.records("orders"))
        for race in race_sweep(it, preemptions=1)
    ]
    assert found == [b"aabb", b"bbaa", b"abba", b"baab"]


def test_process(it, cache, race_sweep):
    """The actors' requests to Redis come from a web server, which is this file."""

    def post():
        urlopen(it.url, b"").close()

    assert [race.run(post, post) and cache.value("n") for race in race_sweep(cache)] == list("221111")


class Counting(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def do_POST(self):
        with redis.Redis.from_url(os.environ["REDIS_URL"]) as client:
            client.set("n", int(client.get("n") or 0) + 1)
        self.do_GET()


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Counting).serve_forever()
