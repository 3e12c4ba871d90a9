"""Fills a stopped daemon's database with ended sandboxes and events, copied from real ones.

The audit entries are not chained, so they can be listed but would not verify.
"""

import json
import time

from harness import storage

EVENTS_PER_SANDBOX = 10
KEYS = 10
SPAN_MS = 24 * 3600 * 1000
# Each rare value is on this many rows, however many there are in all.
RARE = 5
TYPES = ["request.create_sandbox", "sandbox.created", *["request.exec"] * 7, "sandbox.ended"]


class History:
    def __init__(self, sandboxes):
        self.sandboxes = sandboxes
        self._start_ms = int(time.time() * 1000) - SPAN_MS - 60_000

    def ms(self, number):
        return self._start_ms + number * SPAN_MS // self.sandboxes

    def id(self, number, event=0):
        """A UUIDv7 for a sandbox or, from 1, one of its events."""
        return f"{self.ms(number):012x}7{event:03x}8{number:015x}"

    @staticmethod
    def key(number):
        return f"{'0' * 12}70008{number % KEYS:015x}"

    def labels(self, number):
        rare = {"rare": "yes"} if self._is_rare(number) else {}
        return {"team": str(number % 4), "job": str(number), **rare}

    def _is_rare(self, number):
        return number % (self.sandboxes // RARE) == 0

    def write(self, state, model_id):
        with storage.database(state, "rw") as db:
            db.execute("PRAGMA synchronous = OFF")
            db.execute("PRAGMA cache_size = -262144")
            db.execute("BEGIN")
            for table, column, changes in (
                ("sandboxes", "id", self._sandboxes),
                ("sandbox_labels", "sandbox_id", self._labels),
                ("journals", "sandbox_id", lambda _, number: [{"sandbox_id": self.id(number)}]),
                ("events", "sandbox_id", self._events),
                ("audit_entries", "sandbox_id", self._entries),
            ):
                found = db.execute(f"SELECT * FROM {table} WHERE {column} = ?", [model_id])
                names = [name for name, *_ in found.description]
                model = dict(zip(names, found.fetchall()[0], strict=True))
                record = json.loads(model.get("record", "{}"))
                numbers = range(self.sandboxes)
                rows = (model | row for number in numbers for row in changes(record, number))
                values = ", ".join(f":{name}" for name in names)
                db.executemany(f"INSERT INTO {table} VALUES ({values})", rows)
            db.execute("COMMIT")
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _sandboxes(self, record, number):
        id, settings = self.id(number), record["settings"] | {"labels": self.labels(number)}
        text = json.dumps(record | {"id": id, "settings": settings})
        yield {"id": id, "ended_at": self.ms(number), "record": text}

    def _labels(self, _, number):
        for name, value in self.labels(number).items():
            yield {"sandbox_id": self.id(number), "name": name, "value": value}

    def _events(self, record, number):
        for event in range(1, EVENTS_PER_SANDBOX + 1):
            id = self.id(number, event)
            yield {
                "sandbox_id": self.id(number),
                "id": id,
                "record": json.dumps(record | {"id": id}),
            }

    def _entries(self, record, number):
        for event, kind in enumerate(TYPES, 1):
            columns = {
                "id": self.id(number, event),
                "tenant": "other" if number % 10 == 1 else "default",
                "type": "refused.exec" if self._is_rare(number) and event == 1 else kind,
                "key_id": self.key(number),
                "sandbox_id": self.id(number),
                "object_id": f"object-{number}",
            }
            yield columns | {"record": json.dumps(record | columns)}
