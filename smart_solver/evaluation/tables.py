"""The tables of a score and of a comparison. The terminal, the report and the exported files all show these."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from smart_solver.errors import InputError
from smart_solver.evaluation import metrics
from smart_solver.evaluation.changed import LABELS, changes_of
from smart_solver.evaluation.estimator import Baselines
from smart_solver.evaluation.formats import GAIN, Cell, Gain, Judged, Kind, Table, cell_text
from smart_solver.evaluation.intervals import RESAMPLING, Estimate, Resampled, Widened, verdict
from smart_solver.evaluation.metrics import Breakdown
from smart_solver.evaluation.naming import Unread
from smart_solver.evaluation.pairing import pair, some
from smart_solver.evaluation.published import Quoted
from smart_solver.evaluation.scores import Score, Standing
from smart_solver.puzzle import LETTERS, Prediction, Puzzle

USAGE = ("Requests", "Prompt tokens", "Reply tokens")
REMEDIES: dict[str, str] = {
    Unread.NO_VERDICT: " (a prompt can ask for a last line such as `Answer: B`)",
    Unread.NO_OPTION: " (of raw replies, --rule nearest counts a number as the nearest option)",
    Unread.STILL_THINKING: " (the model may need more tokens)",
}
READINGS = {
    "strict": "the strict rule: a reply must name one option, and nothing is guessed",
    "nearest": "the nearest-number rule: a number that is no option counts as the nearest one",
}


def shown_metrics(*results: Score | Standing) -> dict[str, str]:
    """The metrics worth a column, by key, with their titles. None is empty, and none only repeats another."""

    def has(metric: str) -> bool:
        return any(result.estimate(metric) for result in results)

    is_weighted = any(result.weighted for result in results)
    is_routed = has("router_accuracy")
    is_written = any("no options" in result.changes for result in results)
    as_in_paper = is_weighted or is_routed or is_written
    titles = {"accuracy": "O_acc" if as_in_paper else "Accuracy"}
    if is_routed or is_written or any(map(_values_differ, results)):
        titles["s_acc"] = "S_acc" if as_in_paper else "Exact value"
    if is_weighted:
        titles["wosa"] = "WOSA"
    if has("text_wosa") and has("vl_wosa"):
        titles["text_wosa"] = "Text-WOSA" if as_in_paper else "Text only"
        titles["vl_wosa"] = "VL-WOSA" if as_in_paper else "With a picture"
    titles |= {"router_accuracy": "Router", "router_skill_accuracy": "Router's skill"}
    return {metric: title for metric, title in titles.items() if metric == "accuracy" or has(metric)}


def score_table(score: Score, name: str = "This run") -> Table:
    """The answers' row, and one for each baseline with the answers' paired gain on it."""
    titles = shown_metrics(score)
    rows: list[list[Cell]] = [[name, *map(score.estimate, titles)]]
    for baseline, found in score.baselines.items():
        rows.append([baseline, *map(found.get, titles), *against_baseline(found["gain"], name)])
    header = ["Answers", *titles.values(), "Gain on the baseline", "Verdict"]
    return Table(header, rows, notes(score))


def breakdown_table(score: Score, by: Breakdown) -> Table:
    """One row for each skill, tag or root."""
    groups = _require_groups(getattr(score, f"by_{by}"), by)
    titles = shown_metrics(score)
    others = [metric for metric in ("s_acc", "wosa", "router_accuracy") if metric in titles]
    rows: list[list[Cell]] = [
        [name, figures.puzzles, figures.estimate("accuracy"), *map(vars(figures).get, others)]
        for name, figures in groups.items()
    ]
    header = [by.capitalize(), "Puzzles", titles["accuracy"], *(titles[metric] for metric in others)]
    return Table(header, rows, notes(score, [by], is_whole=False))


def comparison_table(
    standings: Sequence[Standing],
    by: Breakdown | None = None,
    baselines: Baselines | None = None,
    quoted: Sequence[Quoted] = (),
) -> Table:
    """One row for each contender, baseline and quoted figure.

    Its columns are the metrics, or with `by` the accuracy and the gain on each skill, tag or root.
    """
    first = standings[0]
    titles = shown_metrics(*standings)
    main = "wosa" if "wosa" in titles else "accuracy"
    sizes = _require_groups(first.sizes[by], by) if by else {}
    shown = [metric for metric in titles if metric in ("accuracy", main) or not (by or "skill" in metric)]

    def scores(figures: Mapping[str, Any]) -> list[Cell]:
        """Only the metric that the verdict rests on has its interval, to keep the table narrow."""
        groups = figures.get(f"by_{by}") or {}
        cells = list(map(groups.get, sizes))
        for metric in shown:
            found = figures.get(metric)
            cells.append(Estimate(found.value, None) if metric != main and isinstance(found, Estimate) else found)
        return cells

    answers: list[list[Cell]] = []
    verdicts: dict[tuple[int, int], str] = {}
    judged_columns = [*range(1, 1 + len(sizes)), 1 + len(sizes) + shown.index(main)]
    for number, row in enumerate(standings):
        gains = [*map(row.gains.get(by or "", {}).get, sizes), row.wosa_gain]
        verdicts |= {(number, column): verdict(gain) for column, gain in zip(judged_columns, gains, strict=True)}
        judged = [gain and Judged(*gain) for gain in gains] if by else [_gain(row.wosa_gain), row.verdict or None]
        usage = [count or None for count in (row.requests, *row.tokens.values())]
        answers.append([row.name, *scores(vars(row)), *judged, *usage])
    blocks: dict[Kind, list[list[Cell]]] = {
        "answers": answers,
        "baseline": [[name, *scores(found)] for name, found in (baselines or {}).items()],
        "quoted": [[f"{each.name} (quoted)", *scores(each._asdict())] for each in quoted],
    }
    headings = {}
    if by:
        blocks["count"] = [["Puzzles", *(puzzles for puzzles, _ in sizes.values()), first.puzzles]]
        if by != "root" and first.resampled == "roots":
            blocks["count"].append(["Roots", *(roots for _, roots in sizes.values()), first.roots])
        headings = {f"{GAIN}: {group}": (GAIN, group) for group in sizes} | {GAIN: (GAIN, titles[main])}
        headings |= {title: ("Answers", title) for title in USAGE}
    header = ["Answers", *sizes, *(titles[metric] for metric in shown), *(headings or [GAIN, "Verdict", *USAGE])]
    rows = list(chain(*blocks.values()))
    told = [
        _size(first.puzzles, first.subset),
        *(f"{row.name}: {' '.join(_cautions(row))}" for row in standings if _cautions(row)),
        *_reading(row.reading for row in standings),
        *comparison_notes(standings, by, chain(*rows)),
    ]
    return Table(header, rows, told, [kind for kind, own in blocks.items() for _ in own], headings, verdicts)


def puzzle_table(
    puzzles: Sequence[Puzzle], contenders: Mapping[str, Sequence[Prediction]], subset: str | None = None
) -> Table:
    """One row for each puzzle, with its right answer. Among several contenders, a column starts with its own's name."""
    rows: list[dict[str, Cell]] = [
        {
            "id": puzzle.id,
            "root": puzzle.root,
            "skill": puzzle.skill and puzzle.skill.value,
            "tags": _joined(puzzle.tags),
            "weight": puzzle.weight,
            "question": puzzle.question,
            "answer": _letter(puzzle.answer),
            "answer_text": puzzle.answer_text,
        }
        for puzzle in puzzles
    ]
    rules = []
    for name, predictions in contenders.items():
        pairs = pair(puzzles, predictions)
        rules.append(metrics.reading_rule(pairs))
        prefix = f"{name}: " if len(contenders) > 1 else ""
        for row, both in zip(rows, pairs, strict=True):
            row |= {prefix + title: cell for title, cell in _answer_cells(*both).items()}
    return Table(list(rows[0]), [list(row.values()) for row in rows], [_size(len(puzzles), subset), *_reading(rules)])


def notes(score: Score, shown: Sequence[Breakdown] = (), is_whole: bool = True) -> list[str]:
    """The sentences that must stand beside a score. They end with its `score_notes`."""
    lost = [f"{count:,} unread: {cause}{REMEDIES.get(cause, '')}." for cause, count in score.unread.items()]
    lost += [f"{count:,} failed: {cause}" for cause, count in list(score.failures.items())[:5]]
    return [
        _size(score.puzzles, score.subset),
        *_cautions(score),
        *lost,
        *_reading([score.reading]),
        *new_questions_note(score),
        *score_notes(score, shown, is_whole),
    ]


def score_notes(score: Score, shown: Sequence[Breakdown] = (), is_whole: bool = True) -> list[str]:
    """On the intervals of the `shown` breakdowns; and if it `is_whole`, on those of the score and its gains."""
    cells: list[Cell] = []
    gains = []
    roots = {}
    if is_whole:
        cells += map(score.estimate, shown_metrics(score))
        gains = [(found["gain"], found["accuracy"]) for found in score.baselines.values()]
    for by in shown:
        groups = getattr(score, f"by_{by}")
        cells += [figures.estimate("accuracy") for figures in groups.values()]
        roots[by] = {name: figures.roots for name, figures in groups.items()}
    return _interval_notes(score.resampled, roots, cells, gains)


def comparison_notes(standings: Sequence[Standing], by: Breakdown | None, others: Iterable[Cell] = ()) -> list[str]:
    """On the intervals of the contenders' scores and gains, overall or `by` group, and on `others` beside them."""
    first = standings[0]
    cells = list(others)
    gains = [(row.wosa_gain, first.wosa) for row in standings]
    roots = {}
    if by:
        roots[by] = {name: count for name, (_, count) in first.sizes[by].items()}
        for row in standings:
            cells += getattr(row, f"by_{by}").values()
            gains += [(gain, getattr(first, f"by_{by}")[name]) for name, gain in row.gains.get(by, {}).items()]
    else:
        cells += [row.wosa for row in standings]
    found = _interval_notes(first.resampled, roots, cells, gains)
    if len(standings) > 1:
        found.append(f"Gains are over {first.name}, paired by puzzle. One whose interval holds zero is noise.")
    return found


def usage_note(result: Score) -> str:
    """What a chat model was asked for these answers. Empty if none was."""
    if not any(result.tokens.values()):
        return ""
    tokens = "{prompt:,} of prompts and {completion:,} of replies".format(**result.tokens)
    return f"{tokens}, in {result.requests:,} requests" if result.requests else tokens


def against_baseline(gain: Estimate | None, name: str) -> tuple[Gain | None, str]:
    """The gain of the answers of this `name`, with a verdict that nobody can take for the baseline's."""
    word = verdict(gain)
    return _gain(gain), f"{name} is {word}" if word in ("better", "worse") else word


def changes_note(result: Score | Standing) -> str:
    """Such as `options redrawn (in 90 of 100), no picture`. Empty for plain puzzles."""
    return ", ".join(
        LABELS.get(change, change) + ("" if count == result.puzzles else f" (in {count:,} of {result.puzzles:,})")
        for change, count in result.changes.items()
    )


def new_questions_note(score: Score) -> list[str]:
    """A model that answers from the text alone can learn a training question's answer by heart."""
    new = score.new_questions
    if not new:
        return []
    titles = shown_metrics(score)
    figures = [f"{titles[name]} {cell_text(new.estimate(name))}" for name in ("accuracy", "s_acc") if name in titles]
    known = f"{score.puzzles - new.puzzles:,} of these questions are also training questions"
    return [f"{known}. On the other {new.puzzles:,}: {', '.join(figures)}."]


def _interval_notes(
    resampled: Resampled,
    roots: Mapping[Breakdown, Mapping[str, int]],
    cells: Sequence[Cell],
    gains: Sequence[tuple[Estimate | None, Estimate | None]],
) -> list[str]:
    """What the intervals speak of, and why some look odd. Each gain comes with the score that it is over."""
    found = [RESAMPLING[resampled]]
    lone = [name for by, own in roots.items() for name, count in own.items() if count == 1 and by != "root"]
    if resampled == "roots" and (lone or "root" in roots):
        named = f" (as in {some(lone)})" if lone else ""
        found.append(f"The interval of a single root{named} resamples its instances, and speaks of it alone.")
    widened = [(cell.value, cell.interval) for cell in cells if isinstance(cell, Widened) and cell.interval]
    highs = sorted({round(high, 1) for value, (_, high) in widened if value < 50})
    lows = sorted({round(low, 1) for value, (low, _) in widened if value >= 50})
    for ends, verb, score in ((highs, "end", 0), (lows, "start", 100)):
        if ends:
            listed = ", ".join(map(str, ends)) if len(ends) < 8 else f"one of {len(ends)} values"
            found.append(f"Some intervals {verb} at {listed} whatever the score: on so few roots, even {score} would.")
    totals = [over.value + end for gain, over in gains if gain and over for end in gain.interval or ()]
    if not all(-0.05 < total < 100.05 for total in totals):
        found.append(
            "A gain's interval may reach further than the other score seems to allow, as that is uncertain too."
        )
    return found


def _answer_cells(puzzle: Puzzle, answer: Prediction) -> dict[str, Cell]:
    return {
        "choice": _letter(answer.choice),
        "choice_text": None if answer.choice is None else puzzle.options[answer.choice],
        "right": int(metrics.is_right(puzzle, answer)) if puzzle.has_key else None,
        "probability": metrics.chosen_probability(answer),
        "generated": answer.generated,
        "route": str(answer.trace["route"]) if "route" in answer.trace else None,
        "changes": _joined(changes_of(answer)),
        "unanswered": _joined(metrics.why_unanswered(puzzle, answer)),
        "unread": _joined(metrics.why_unread(answer)),
    }


def _letter(option: int | None) -> str | None:
    return None if option is None else LETTERS[option]


def _joined(words: Iterable[str]) -> str | None:
    return "; ".join(words) or None


def _values_differ(result: Score | Standing) -> bool:
    """Whether S_acc says something new. Options that repeat part it from accuracy by less than this."""
    exact, chosen = map(result.estimate, ("s_acc", "accuracy"))
    return bool(exact and chosen and abs(exact.value - chosen.value) >= 0.5)


def _size(puzzles: int, subset: str | None) -> str:
    return f"A SUBSET: {subset}." if subset else f"{puzzles:,} puzzles."


def _cautions(result: Score | Standing) -> list[str]:
    found = [f"CHANGED PUZZLES: {changes_note(result)}."] if result.changes else []
    if result.unanswered:
        found.append(f"{result.unanswered:,} UNANSWERED, counted as wrong.")
    if result.trained_on:
        found.append(f"TRAINED ON {result.trained_on:,} of these puzzles, so this is no measure of unseen ones.")
    counts = [getattr(result, name) for name in metrics.REPLY_COUNTS]
    if any(counts):
        found.append("Replies: {:,} cut, {:,} unread and {:,} failed.".format(*counts))
    return found


def _reading(rules: Iterable[str | None]) -> list[str]:
    return [f"Replies were read by {READINGS.get(rule, rule)}." for rule in dict.fromkeys(rules) if rule]


def _gain(found: Estimate | None) -> Gain | None:
    return Gain(*found) if found else None


def _require_groups[Group](groups: dict[str, Group], by: Breakdown) -> dict[str, Group]:
    if not groups:
        raise InputError(f"--by {by}: these puzzles have no {by}s")
    return groups
