"""How like the reference a rationale or an open answer is. Each figure is a mean over puzzles, from 0 to 100."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from smart_solver.errors import InputError
from smart_solver.evaluation.intervals import Design, Estimate
from smart_solver.evaluation.pairing import Pair

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

TextScores = dict[str, dict[str, Estimate | None]]
"""By what was compared, then by `bleu_1`, `bleu_4`, `rouge_l` and `similarity`."""


def text_scores(pairs: Sequence[Pair], fixed_roots: bool = False) -> TextScores:
    """Beside each, the same texts against the references in another order, which is what style alone earns."""
    kinds = {
        "answers": [(p, a.generated or "", p.answer_text or "") for p, a in pairs if not p.options],
        "rationales": [(p, str(a.trace.get("rationale", "")), p.rationale) for p, a in pairs if p.rationale],
    }
    kinds = {kind: rows for kind, rows in kinds.items() if any(text for _, text, _ in rows)}
    if not kinds:
        raise InputError("--text: these answers hold no open answer, and no rationale that has a reference")
    try:
        from rouge_score.rouge_scorer import RougeScorer
        from sacrebleu.metrics.bleu import BLEU
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise InputError("--text needs: pip install sacrebleu rouge-score sentence-transformers") from error
    bleus = {f"bleu_{n}": BLEU(lowercase=True, max_ngram_order=n, effective_order=True) for n in (1, 4)}
    rouge = RougeScorer(["rougeL"])
    embed = partial(SentenceTransformer(EMBEDDER).encode, normalize_embeddings=True, show_progress_bar=False)

    found = {}
    for kind, rows in kinds.items():
        puzzles, texts, references = map(list, zip(*rows, strict=True))
        design = Design.of(puzzles, fixed_roots)
        embedded = embed(texts)
        shuffled = random.Random(0).sample(references, len(references))
        for name, against in ((kind, references), (f"{kind}, references shuffled", shuffled)):
            both = list(zip(texts, against, strict=True))
            values: dict[str, Any] = {
                key: [bleu.sentence_score(t, [r]).score / 100 for t, r in both] for key, bleu in bleus.items()
            }
            values["rouge_l"] = [rouge.score(r, t)["rougeL"].fmeasure for t, r in both]
            values["similarity"] = np.where(list(map(bool, texts)), (embedded * embed(against)).sum(1), 0)
            found[name] = {
                key: design.means(np.array(each, float), np.ones(len(rows)))[0] for key, each in values.items()
            }
    return found
