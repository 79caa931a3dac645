"""Fills a history database with support conversations, in English and in Chinese.

Up to 20,000 distinct runs are saved as the orchestrator saves them. SQL then repeats their rows at earlier times,
under other ids, which is much faster. The oldest runs, with the rare words, are not repeated.
"""

import itertools
import random
import time

from rolemesh_broker.database import runs
from rolemesh_broker.database.orphans import batches
from rolemesh_broker.database.tables import metadata as schema
from rolemesh_protocol import jsonvalue

DISTINCT = 20_000
SPAN = 5 * 86400
RARE_WORD = "quarantine"
RARE_CHINESE = "鹦鹉"
_COMMON = ["the", "order", "refund", "please", "account", "payment", "delivery", "invoice", "thanks", "help"]
_SYLLABLES = [a + b + c for a in "bcdfghlmnprstvw" for b in "aeiou" for c in ("", "n", "r", "s", "t", "l")]


class Writer:
    """Writes text in which a few words are common and most are rare, as in a real language."""

    def __init__(self):
        self.rng = rng = random.Random(1)
        self.english = _COMMON + ["".join(rng.choices(_SYLLABLES, k=rng.randint(1, 3))) for _ in range(20_000)]
        characters = [chr(0x4E00 + number) for number in range(3000)]
        self.chinese = ["订单", "退款"] + ["".join(rng.choices(characters, k=2)) for _ in range(len(self.english) - 2)]
        self._weights = list(itertools.accumulate(1 / rank for rank in range(1, len(self.english) + 1)))

    def text(self, words, chinese=False):
        chosen = self.rng.choices(self.chinese if chinese else self.english, cum_weights=self._weights, k=words)
        return ("" if chinese else " ").join(chosen)


def run_id(repetition, number):
    return f"run-{repetition:03}-{number:05}"


def fill(database, template, version, count):
    """Store `count` variations of a run. Return their ids, and how many were saved in a second."""
    distinct = min(DISTINCT, count // 10)
    writer = Writer()
    rng = writer.rng
    gap = SPAN / count
    now = time.time()

    def variation(name, at, extra=""):
        chinese = rng.random() < 0.2
        question = {"order": rng.randrange(10**7), "text": writer.text(15, chinese) + extra}
        answer = {"reply": writer.text(1000 if rng.random() < 0.02 else 25, chinese)}
        values = {"input": question, "output": answer, "metadata": {"plan": rng.choice(["free", "pro", "team"])}}
        digests = {field: jsonvalue.digest(jsonvalue.dumps(value)) for field, value in values.items()}
        head = {
            "id": name,
            "submitted_at": at,
            "workflow": rng.choices(["answer", "triage", "audit"], [80, 19, 1])[0],
            "status": rng.choices(["succeeded", "failed"], [97, 3])[0],
            "tenant": f"tenant-{rng.randrange(100)}",
            "thread": f"thread-{rng.randrange(distinct)}",
        }
        original = template.root
        stored = original.values | {digests[field]: value for field, value in values.items()}
        varied = type(original.head)(**dict(original.head) | head | digests)
        root = original.model_copy(update={"head": varied, "values": stored})
        return runs.CopyToSave(template.model_copy(update={"run": name, "runs": {name: root}}), version, at, at)

    seconds = 0
    for numbers in batches(range(distinct)):
        copies = [variation(run_id(0, number), now - (distinct - number) * gap) for number in numbers]
        began = time.perf_counter()
        runs.save(database, copies)
        seconds += time.perf_counter() - began
    oldest = [variation(f"oldest-{n}", now - SPAN - 9 + n, f" {RARE_WORD} {RARE_CHINESE}") for n in range(3)]
    runs.save(database, oldest)
    repetitions = count // distinct
    _repeat(database, repetitions, distinct * gap)
    names = [run_id(repetition, number) for repetition in range(repetitions) for number in range(distinct)]
    return [*names, *(each.copy.run for each in oldest)], distinct / seconds


def _repeat(database, repetitions, period):
    with database.write(seconds=3600) as sql:
        execute = sql.exec_driver_sql
        if not database.is_sqlite:  # Building the index afterwards is faster than adding to it.
            create_index = execute("SELECT indexdef FROM pg_indexes WHERE indexname = 'runs_search'").scalar()
            execute("DROP INDEX runs_search")
        for repetition in range(1, repetitions):
            for statement in _repetition(database, repetition, period):
                execute(statement)
        if not database.is_sqlite:
            execute("SET LOCAL maintenance_work_mem = '512MB'")
            execute(create_index)
            execute("ANALYZE")  # Autovacuum does this as a real database grows.


def _repetition(database, repetition, period):
    """Yield the statements that repeat the distinct runs once. The new rows have negative numbers."""

    def renamed(text):
        return f"replace({text}, 'run-000-', 'run-{repetition:03}-')"

    head = f"convert_to({renamed('''convert_from(head, 'UTF8')''')}, 'UTF8')"
    changes = {name: f"{name} - {repetition * 2 * DISTINCT}" for name in ("number", "copy", "run")}
    changes |= {name: f"{name} - {repetition * period}" for name in ("listed_at", "retention_start")}
    changes |= {name: renamed(name) for name in ("id", "root")}
    changes["head"] = f"CAST({renamed('CAST(head AS TEXT)')} AS BLOB)" if database.is_sqlite else head
    distinct = "id >= 'run-000-' AND id < 'run-001-' AND mesh = 'bench'"
    for table, condition in {
        "run_copies": distinct,
        "runs": distinct,
        "body_uses": f"copy IN (SELECT number FROM run_copies WHERE {distinct})",
        "run_bodies": f"run IN (SELECT number FROM runs WHERE {distinct})",
    }.items():
        names = schema.tables[table].columns.keys()
        values = ", ".join(changes.get(name, name) for name in names)
        yield f"INSERT INTO {table} ({', '.join(names)}) SELECT {values} FROM {table} WHERE {condition}"
