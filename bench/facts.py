"""Score a captioner on facts: the share of each clip's facts that its caption states rightly and in order.

    python -m bench.facts runs/music FACTS.jsonl

Each line of FACTS has a `file_name` and `parts`, one object of facts for each phrase. The n-th mention of a kind of
fact (an instrument, a tempo) is compared with the n-th part.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from nanoaudio import infer


def mentions(caption: str, values: set[str]) -> list[str]:
    any_value = "|".join(map(re.escape, values))
    return re.findall(rf"\b({any_value})\b", caption)


def main(model: str, facts: str) -> None:
    rows = [json.loads(line) for line in Path(facts).read_text().splitlines()]
    values_of = defaultdict(set)
    for row in rows:
        for part in row["parts"]:
            for kind, value in part.items():
                values_of[kind].add(value)

    results = infer.load(model).apply(Path(facts).parent / row["file_name"] for row in rows)
    hits = defaultdict(list)
    for row, result in zip(rows, results, strict=True):
        for kind, values in values_of.items():
            said = mentions(result["text"], values)
            for i, part in enumerate(row["parts"]):
                is_right = i < len(said) and said[i] == part[kind]
                hits["facts"].append(is_right)
                hits[kind].append(is_right)
    print(json.dumps({kind: round(fmean(marks), 4) for kind, marks in hits.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
