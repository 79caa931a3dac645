"""The diamond as a Celery application, tuned as Celery's guide to optimising advises for short tasks."""

from celery import Celery, group

app = Celery("canvas")
app.conf.worker_prefetch_multiplier = 64


@app.task(name="start", ignore_result=True)
def start(value):
    return value


@app.task(name="echo")
def echo(value):
    return value


@app.task(name="first")
def first(values):
    return values[0]


def diamond(value):
    return start.s(value) | group(echo.s(), echo.s(), echo.s()) | first.s()
