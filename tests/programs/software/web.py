"""A WSGI application that asks redis and PostgreSQL for each request, and checks their answers."""

import itertools
import threading

import psycopg2
import redis


def application(address, redis_port, postgres_port):
    local, numbers = threading.local(), itertools.count()

    def respond(_, start_response):
        if not hasattr(local, "cache"):
            local.cache = redis.Redis(address, redis_port)
            database = psycopg2.connect(
                host=address, port=postgres_port, user="test", dbname="postgres"
            )
            database.autocommit = True
            local.cursor = database.cursor()
        number = next(numbers)
        assert local.cache.echo(number) == b"%d" % number
        local.cursor.execute("select %s + 1", [number])
        assert local.cursor.fetchall() == [(number + 1,)]
        start_response("200 OK", [("Content-Length", "8")])
        return [b"verified"]

    return respond
