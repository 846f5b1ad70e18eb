"""How often the learned router picks the right model for a root that it has not seen. Nothing is timed."""

from collections import Counter
from pathlib import Path

from benchmarks.bench import Bench
from smart_solver.config import DataSettings
from smart_solver.data.sources import read_puzzles
from smart_solver.data.splits import split
from smart_solver.solvers.routed.learned_router import LearnedRouter, question_states


def routing(bench: Bench) -> None:
    """Over the training and validation roots; the test roots are not read."""
    assert bench.settings.data.path
    train, val, _ = split(read_puzzles(Path(bench.settings.data.path)), DataSettings())
    puzzles, solver = train + val, bench.solver([])
    skills = [puzzle.skill for puzzle in puzzles if puzzle.skill]
    states, roots = question_states(solver.experts["key"], puzzles, solver.batches), sorted({p.group for p in puzzles})
    majority = max(Counter(skill.expert for skill in skills).values()) / len(skills)
    print(f"\n### The learned router, on {len(puzzles)} puzzles of {len(roots)} roots (the majority: {majority:.1%})")
    print("\n| Folds | Right model | Right skill |\n| --- | --- | --- |")
    for folds in (len(roots), 10, 5):
        routes, named = 0, 0
        for fold in range(folds):
            held = [at for at, puzzle in enumerate(puzzles) if puzzle.group in roots[fold::folds]]
            rest = sorted(set(range(len(puzzles))) - set(held))
            found = LearnedRouter.fit(states[rest], [skills[at] for at in rest]).route(states[held])
            routes += sum(route["route"] == skills[at].expert for at, route in zip(held, found, strict=True))
            named += sum(route["routed_skill"] == skills[at] for at, route in zip(held, found, strict=True))
        print(f"| {folds} | {routes / len(puzzles):.1%} | {named / len(puzzles):.1%} |", flush=True)
