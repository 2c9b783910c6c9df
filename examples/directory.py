"""A task that only a tool can solve: the model must look up a person's room.

python3 directory.py prompts > rooms.jsonl    writes the prompts
python3 directory.py                          is the reward command, which also runs the tool
"""

import json
import random
import re
import sys
from typing import Any

Object = dict[str, Any]

NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana", "Ivan", "June", "Kim", "Leo"]
SURNAMES = ["Berg", "Costa", "Diaz", "Evans", "Fox", "Gray", "Hill", "Ito", "Jones", "King", "Lund"]
TOOLS = [{"name": "room", "parameters": {"properties": {"of": {"type": "string"}}}}]
# A model as small as SmolLM2-135M makes no call unless it has seen one.
EXAMPLE = [
    {"role": "user", "content": "Where is Max Roth?"},
    {"role": "assistant", "tool_calls": [{"name": "room", "arguments": {"of": "Max Roth"}}]},
    {"role": "tool", "content": "307"},
    {"role": "assistant", "content": "In room 307."},
]


def write_prompts() -> None:
    rng = random.Random(0)
    for person in (f"{name} {surname}" for name in NAMES for surname in SURNAMES):
        messages = [*EXAMPLE, {"role": "user", "content": f"Where is {person}?"}]
        room = str(rng.randrange(100, 1000))
        print(json.dumps({"messages": messages, "tools": TOOLS, "person": person, "room": room}))


def run_tool(call: Object, record: Object) -> Object:
    is_known = call["function"]["arguments"].get("of") == record["person"]
    return {"role": "tool", "content": record["room"] if is_known else "No such person."}


def answer(record: Object) -> Object:
    """Runs the model's calls, or else scores its reply. A good call earns a part of the reward."""
    calls = record["message"].get("tool_calls")
    if calls and not record["last_turn"]:
        return {"messages": [run_tool(call, record) for call in calls]}
    looked_up = any(message["content"] == record["room"] for message in record["history"])
    numbers = re.findall(r"\d+", record["message"]["content"])
    return {"right": int(looked_up and numbers == [record["room"]]), "looked_up": int(looked_up)}


if sys.argv[1:] == ["prompts"]:
    write_prompts()
else:
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))))
