"""How many published replies the choice reader reads: `python -m benchmarks.replies FOLDER`."""

import sys
from collections import Counter
from pathlib import Path

from tests.published_replies import outcomes

if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).glob("*.jsonl.xz")):
        found = list(outcomes(path))
        print(path.name, dict(Counter(outcome for outcome, _ in found)))
        for outcome, reply in found:
            if outcome in ("unread", "misread"):
                print(f"  {outcome}: {reply[-120:]!r}")
