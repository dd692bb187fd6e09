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


def main(model: str, facts: str) -> None:
    rows = [json.loads(line) for line in Path(facts).read_text().splitlines()]
    results = infer.load(model).apply(Path(facts).parent / row["file_name"] for row in rows)
    values = {kind: {part[kind] for row in rows for part in row["parts"]} for kind in rows[0]["parts"][0]}
    right: dict[str, list[bool]] = defaultdict(list)
    for row, result in zip(rows, results, strict=True):
        for kind, known in values.items():
            said = re.findall(rf"\b({'|'.join(map(re.escape, known))})\b", result["text"])
            right[kind] += [said[i : i + 1] == [part[kind]] for i, part in enumerate(row["parts"])]
    print(
        json.dumps({kind: round(fmean(hits), 4) for kind, hits in ({"facts": sum(right.values(), [])} | right).items()})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
