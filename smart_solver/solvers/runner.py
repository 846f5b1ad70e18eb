"""Runs a solver: on a job's ranks, on what `data.show` allows, with a journal, or against a deadline."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from smart_solver.config import Devices, Settings
from smart_solver.data.experiments import withheld
from smart_solver.evaluation.answers import from_line, to_line
from smart_solver.evaluation.changed import labelled
from smart_solver.features.filling import Feature, fill
from smart_solver.features.store import FeatureStore
from smart_solver.puzzle import Detail, Prediction, Puzzle
from smart_solver.runs import Run, members_of
from smart_solver.runtime.cache import Store, digest
from smart_solver.runtime.fingerprints import content_hashes
from smart_solver.runtime.machine import choose_machine
from smart_solver.runtime.memory import free_memory
from smart_solver.runtime.progress import progress_bar
from smart_solver.runtime.ranks import Ranks
from smart_solver.runtime.timing import LOADING, timed
from smart_solver.solvers.base import Answers, Solver
from smart_solver.solvers.provenance import fingerprint, require_same_base

ANSWERING = "Answering"
FIRST_ROUND = 8


class Runner:
    """Making one starts or joins the ranks, and loads no weights. Tell its `features` the puzzles first.

    The runs that the solver answers with are its `members`. They take turns in memory, unless it `keeps_models`.
    """

    def __init__(
        self, run: Run, settings: Settings, devices: Devices | Ranks = "single", keeps_models: bool = False
    ) -> None:
        require_same_base(run, settings)
        self.run = run
        self.settings = settings
        self.machine = choose_machine(settings, devices, run.precision(settings))
        self.ranks = self.machine.ranks
        self.features = FeatureStore(settings, self.machine, keeps_models)
        self.members = [Runner(member, own, self.ranks, keeps_models) for member, own in members_of(settings)]
        self.is_loaded = False

    @cached_property
    def solver(self) -> Solver[Any]:
        kind: type[Solver[Any]] = resolve_name(self.settings.solver.implementation)
        return kind(self.run, self.settings, self.machine, self.features)

    def check(self, puzzles: Sequence[Puzzle]) -> None:
        """Raises InputError for a puzzle that one of its models cannot read."""
        for runner in (self, *self.members):
            runner.solver.check(puzzles)

    def train(self, train: Sequence[Puzzle], val: Sequence[Puzzle], journal: Path | None = None) -> None:
        """Every rank calls it. The members' answers to `train` are kept in the folder `journal` as they come."""
        train, val = (withheld(puzzles, self.settings.data.show) for puzzles in (train, val))
        self._ask_members(train, journal, ANSWERING)
        self.solver.train(train, val)
        free_memory()

    def load(self) -> None:
        if not self.is_loaded:
            with timed(LOADING):
                self.solver.load()
            self.is_loaded = True

    def answer(
        self, puzzles: Sequence[Puzzle], journal: Path | None = None, title: str = ANSWERING
    ) -> list[Prediction]:
        """One prediction for each puzzle, in order. Every rank calls it, answers its shard, and gets them all.

        Answers are kept in the folder `journal` as they come, so that a killed job need not repeat them. They then
        carry their fingerprint.
        """
        self._ask_members(withheld(puzzles, self.settings.data.show), journal, title)
        workers = self.ranks.sharing(self.settings.solver)
        own = workers.shard(range(len(puzzles)))
        if journal:
            found = self._journalled(puzzles, own, journal, title)
        else:
            found = dict(self._with_progress(puzzles, own, title))
        predictions = workers.all_gather_shards([found[position] for position in own])
        return [
            replace(each, trace={**each.trace, "trained_on": True}) if self.was_trained_on(puzzle) else each
            for each, puzzle in zip(predictions, puzzles, strict=True)
        ]

    def was_trained_on(self, puzzle: Puzzle) -> bool:
        return not self._learned.isdisjoint(content_hashes(puzzle, self.features.keys))

    def improve(self, puzzles: Sequence[Puzzle], detail: Detail, deadline: float) -> Answers:
        """One pass of a timed submission: answers again where `detail` adds something.

        It computes that detail's feature, whose model stays loaded until `features.unload`.
        """
        self.load()
        if self.members:
            yield from self._improve_members(puzzles, detail, deadline)
            return
        # Quick answers get a third of the time, so that a slow server cannot keep the rest from reasoning.
        is_prelude = detail == Detail.PICTURE and self.solver.is_deeper_in_full
        self.solver.until = time.time() + (deadline - time.time()) / 3 if is_prelude else math.inf
        feature = next((feature for feature in self.features if feature.detail == detail), None)
        wanted = feature.wanted if feature else {}
        without = [at for at, puzzle in enumerate(puzzles) if self.features.caption_key(puzzle) not in wanted]
        for positions in self._rounds(feature, puzzles, deadline) if feature else ():
            yield from self._predict(puzzles, positions, detail)
        if without and (detail == Detail.PICTURE or (detail == Detail.CAPTION and self.solver.is_deeper_in_full)):
            yield from self._predict(puzzles, without, detail)

    def close(self) -> None:
        """Stops what its solvers have started, and frees their models. They load again if it is asked again."""
        for member in self.members:
            member.close()
        if "solver" in vars(self):
            self.solver.close()
            del self.solver
        self.features.unload()
        if self.is_loaded:
            self.is_loaded = False
            free_memory()

    @cached_property
    def _learned(self) -> set[int]:
        return self.run.learned_hashes(self.settings).union(*(member._learned for member in self.members))

    def _predict(self, puzzles: Sequence[Puzzle], positions: Sequence[int], detail: Detail) -> Answers:
        shown = withheld((puzzles[position] for position in positions), self.settings.data.show)
        for at, prediction in self.solver.predict(shown, detail):
            yield positions[at], labelled(prediction, puzzles[positions[at]], shown[at])

    def _with_progress(self, puzzles: Sequence[Puzzle], positions: Sequence[int], title: str) -> Answers:
        if not positions:
            return
        self.load()
        with progress_bar(title, len(positions), "puzzles") as bar:
            for position, prediction in self._predict(puzzles, positions, Detail.CAPTION):
                yield position, self.features.with_failures(prediction, puzzles[position])
                bar.update()

    def _journalled(
        self, puzzles: Sequence[Puzzle], positions: Sequence[int], folder: Path, title: str
    ) -> dict[int, Prediction]:
        made_by = self.ranks.all_gather(fingerprint(self.run, self.settings, puzzles, self.features.keys))[0]
        journal = Store(folder, "answers", made_by)
        keys = {at: digest(b"%d" % at) for at in positions}
        known = {at: key for at, key in keys.items() if key in journal}
        lines = dict(zip(known, journal.read(list(known.values())), strict=True))
        with journal.writer(at_once=True) as add:
            for at, prediction in self._with_progress(puzzles, [at for at in keys if at not in known], title):
                lines[at] = to_line(prediction).encode()
                if not prediction.has_failed:
                    add({keys[at]: lines[at]})
        return {at: replace(from_line(line.decode()), made_by=made_by) for at, line in lines.items()}

    def _ask_members(self, puzzles: Sequence[Puzzle], journal: Path | None, title: str) -> None:
        self.features.member_answers.clear()
        for number, member in enumerate(self.members):
            member.features.use(self.features.keys, puzzles)
            member.features.fill()
            answers = member.answer(puzzles, journal, f"{title}, member {number + 1}")
            for puzzle, answer in zip(puzzles, answers, strict=True):
                self.features.member_answers[puzzle][number] = answer
            if not self.features.keeps_models:
                member.close()
            self.ranks.barrier()  # Its engine has left the GPUs before any rank loads the next member.

    def _improve_members(self, puzzles: Sequence[Puzzle], detail: Detail, deadline: float) -> Answers:
        """With every member in memory, since each is asked again in the next pass."""
        shown = withheld(puzzles, self.settings.data.show)
        for number, member in enumerate(self.members):
            member.features.use(self.features.keys, shown)
            for position, answer in member.improve(shown, detail, deadline):
                self.features.member_answers[shown[position]][number] = answer
                yield from self._predict(puzzles, [position], detail)
            member.features.unload()
            member.solver.close()  # Its engine would keep the next member off the GPUs.

    def _rounds(self, feature: Feature, puzzles: Sequence[Puzzle], deadline: float) -> Iterator[list[int]]:
        """Computes the feature a round at a time, and yields each round's positions, the weightiest first.

        A round that the deadline cuts is lost whole. So the first is small, and the others fit the time left.
        """
        keys = [self.features.caption_key(puzzle) or b"" for puzzle in puzzles]
        wanted = [at for at, key in enumerate(keys) if key in feature.wanted]
        wanted.sort(key=lambda at: -puzzles[at].weight)
        waiting = [at for at in wanted if keys[at] not in feature.cache]
        if cached := [at for at in wanted if keys[at] in feature.cache]:
            yield cached
        if waiting:
            feature.compute({})  # Loads the model off the first round's clock.
        size = FIRST_ROUND
        while waiting:
            began = time.time()
            ready, waiting = waiting[:size], waiting[size:]
            fill(feature.cache, {keys[at]: feature.wanted[keys[at]] for at in ready}, feature.title, feature.compute)
            yield ready
            fitting = 0.9 * (deadline - time.time()) * size / max(time.time() - began, 1e-3)
            size = max(1, int(min(len(waiting), fitting, max(2 * size, fitting / 2))))
