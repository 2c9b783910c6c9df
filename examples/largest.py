"""Writes questions whose answers `--reward number` can check: python3 largest.py > largest.jsonl"""

import json
import random

rng = random.Random(0)
for _ in range(480):
    a, b, c, d = rng.sample(range(10, 100), 4)
    question = f"Which is the largest: {a}, {b}, {c} or {d}?"
    print(json.dumps({"question": question, "answer": max(a, b, c, d)}))
