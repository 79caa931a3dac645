"""Defines the workflows as a Celery application, tuned as Celery's guide to optimising advises for short tasks."""

from celery import Celery, chain, group

from benchmarks.speed.workflows import HOPS


def application():
    """Its broker and backend come from the environment."""
    app = Celery("canvas")
    app.conf.worker_prefetch_multiplier = 64
    # Only results that a chord or the client reads are kept.
    app.task(name="forward", ignore_result=True, shared=False)(echo)
    app.task(name="echo", shared=False)(echo)
    app.task(name="first", shared=False)(first)
    return app


def echo(value):
    return value


def first(values):
    return values[0]


def diamond_of(app, value):
    middle = group([app.tasks["echo"].s() for _ in "bcd"], app=app)
    return app.tasks["forward"].s(value) | middle | app.tasks["first"].s()


def chain_of(app, value):
    forward = app.tasks["forward"]
    return chain(forward.s(value), *(forward.s() for _ in range(HOPS - 2)), app.tasks["echo"].s())


if __name__ == "__main__":
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    application().start(["--quiet", "worker", "--pool", "prefork", *quiet])
