"""Simulated tables: one in Criteo's format, and an event log with its histories as list columns."""

import numpy as np

from tests.data.logs import START, write_csv


def simulate_criteo(row_count=1500):
    """Returns columns of text. The label depends on the count ``I1`` and the category ``C1``."""
    generator = np.random.default_rng(0)
    counts, category = generator.geometric(0.02, row_count), generator.integers(6, size=row_count)
    logits = 3 * (category % 2) - 1.5 + 1.5 * (np.log(counts) - 3.3)
    # These resemble a float, an overflowing float, a date and an integer.
    hashes = np.array(["1e000003", "4e123456", "20240131", "05db9164", "00000000", "68fd1e64"])

    def blank_out(values, fraction):
        return np.where(generator.random(row_count) < fraction, "", values.astype(str)).tolist()

    return {
        "label": blank_out((generator.logistic(size=row_count) < logits).astype(int), 0),
        "I1": blank_out(counts, 0.05),
        "I2": blank_out(generator.integers(-1, 300, row_count), 0.75),
        "C1": hashes[category].tolist(),
        "C2": blank_out(np.char.mod("%08x", generator.integers(60, size=row_count) * 7**9), 0.75),
    }


def write_columns(path, columns, separator=",", has_header=True):
    rows = [list(columns)] * has_header + list(zip(*columns.values(), strict=True))
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return path


def simulate_log(request_count=150, user_count=6):
    """Returns rows in order of time, two per request. Each user prefers one of three topics."""
    generator, rows = np.random.default_rng(0), []
    for request in range(request_count):
        user = int(generator.integers(user_count))
        for position, item in enumerate(generator.choice(range(1, 41), 2, replace=False).tolist()):
            rows.append(
                {
                    "user": f"u{user}",
                    "item": item,
                    "topic": f"t{item % 3}",
                    "time": START + 997 * request,
                    "position": position,
                    "click": int(generator.random() < (0.85 if item % 3 == user % 3 else 0.15)),
                }
            )
    return rows


def add_lists(rows, max_length=1000):
    """Adds each row's earlier events, and earlier clicks, as Python lists, oldest first."""
    events_by_user, result = {}, []
    for row in rows:
        events = [e for e in events_by_user.setdefault(row["user"], []) if e["time"] < row["time"]]
        events_by_user[row["user"]].append(row)
        lists = {}
        for prefix, history in ("seen", events), ("liked", [e for e in events if e["click"]]):
            history = history[-max_length:]
            for column in "item", "topic", "click", "time":
                lists[f"{prefix}_{column}s"] = [event[column] for event in history]
            lists[f"{prefix}_gaps"] = [row["time"] - event["time"] for event in history]
        result.append(row | lists)
    return result


def write_lists(path, rows, format_list=lambda values: "^".join(map(str, values))):
    def format_row(row):
        return {name: format_list(v) if isinstance(v, list) else v for name, v in row.items()}

    write_csv(path, list(map(format_row, rows)))
    return path
