"""A store as text: one Redis command on each line, with tabs between its words.

The first line gives the time of the dump. `restore` moves every stored time forward by the dump's age, so that the
store always seems to have been written a minute ago, and no retention, deadline or expiry has passed.
"""

import re
import time

NEUTRAL_FOLDER = "/srv/shop"
"""Stands in the dump for the project's folder."""

_DAY = 86_400
_TIME = re.compile(r"(?<![\w.])(\d{10})(?=(\d{3}){0,2}(?!\w))")
"""The whole seconds of a Unix time that is given in seconds, milliseconds or microseconds."""


def dump(redis):
    lines = [f"# {int(time.time())}"]
    for key in sorted(redis.scan_iter()):
        for command in _commands(redis, key):
            words = [word.decode() if isinstance(word, bytes) else str(word) for word in command]
            assert not re.search("[\t\r\n]", "".join(words)), f"{key} does not fit on a line"
            lines.append("\t".join(words))
    return "\n".join(lines) + "\n"


def _commands(redis, key):
    match redis.type(key):
        case b"string":
            yield "SET", key, redis.get(key)
        case b"hash":
            yield from (("HSET", key, *field) for field in sorted(redis.hgetall(key).items()))
        case b"list":
            yield from (("RPUSH", key, item) for item in redis.lrange(key, 0, -1))
        case b"set":
            yield from (("SADD", key, member) for member in sorted(redis.smembers(key)))
        case b"zset":
            yield from (("ZADD", key, score, member) for member, score in redis.zrange(key, 0, -1, withscores=True))
        case b"stream":
            for position, fields in redis.xrange(key):
                yield "XADD", key, position, *(word for field in fields.items() for word in field)
        case other:
            raise AssertionError(f"{key} is a {other}")
    if (expires := redis.pexpiretime(key)) > 0:
        yield "PEXPIREAT", key, expires


def restore(stored, redis, folder):
    """Load the store in the folder `stored` into Redis, and put its archive in the project's `folder`."""
    header, *lines = (stored / "store.tsv").read_text("utf-8").removesuffix("\n").split("\n")
    written = int(header.removeprefix("# "))
    age = int(time.time()) - 60 - written

    def move(match):
        seconds = int(match[1])
        return str(seconds + age if written - _DAY < seconds < written + 365 * _DAY else seconds)

    with redis.pipeline() as pipeline:
        for line in lines:
            words = _TIME.sub(move, line).split("\t")
            if words[-1].startswith(NEUTRAL_FOLDER):
                words[-1] = str(folder) + words[-1].removeprefix(NEUTRAL_FOLDER)
            pipeline.execute_command(*words)
        pipeline.execute()
    for file in (stored / "archive").rglob("*.json"):
        copy = folder / file.relative_to(stored)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(_TIME.sub(move, file.read_text("utf-8")), "utf-8")
