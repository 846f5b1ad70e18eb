"""A vision-language chat model that looks, reasons and votes. It needs no training."""

import asyncio
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from smart_solver import migrations
from smart_solver.chat.chat import Chat
from smart_solver.chat.conversation import Ask, GenerationOptions, Message, Reply, Request, opening_messages
from smart_solver.chat.prompts import instruction_for
from smart_solver.chat.tool.dialogue import converse, without_calls
from smart_solver.chat.tool.session import Sandboxes, most_sandboxes
from smart_solver.data.experiments import withheld
from smart_solver.data.folder import read_folder, write_folder
from smart_solver.errors import InputError
from smart_solver.evaluation.choices import labels_of, read_choice, read_open_answer
from smart_solver.evaluation.naming import Unread
from smart_solver.puzzle import Detail, Puzzle
from smart_solver.runtime import hub
from smart_solver.runtime.picture_index import index_pictures
from smart_solver.solvers.base import Answers, Solver, merge_repeats
from smart_solver.solvers.reasoner.settings import EXAMPLES, ReasonerSettings, reply_with, right_reply
from smart_solver.solvers.reasoner.voting import Ballot, Sample

log = logging.getLogger(__name__)

RECALLED_CHARACTERS = 4000
SECOND_REPLY_TOKENS = 256
"""The most that a model is shown of its first reply when it is asked again, and the most that it may then write."""
FOLLOW_UP_TOKENS = 96
"""About what asking again adds to a prompt, with the shortest answer."""


class Reasoner[Config: ReasonerSettings](Solver[Config]):
    sandboxes = 0
    """How many may live at once."""

    @cached_property
    def chat(self) -> Chat:
        """It loads nothing until a reply is lacking."""
        config = cast(ReasonerSettings, self.config.as_trained(self.run.folder))
        cap = config.token_cap and math.ceil(config.token_cap / self.machine.ranks.sharing(config).working)
        return Chat(config, self.settings, self.machine, cap)

    def train(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        """Copies the examples into the run, so that it needs no data to answer."""
        if train and self.machine.ranks.is_lead and not (self.run.folder / EXAMPLES).exists():
            write_folder(self.run.folder / EXAMPLES, "examples", list(map(_to_keep, train)))
        self.machine.ranks.barrier()

    def load(self) -> None:
        config = self.config
        examples = read_folder(self.run.folder / EXAMPLES) if config.examples else []
        self.examples = withheld(examples, self.settings.data.show)
        self._example_keys = index_pictures(self.examples, self.settings.cache.dir)
        self.is_deeper_in_full = config.mode == "reason" or config.samples > 1
        if config.tools:
            workers = self.machine.ranks.sharing(config)
            self.sandboxes = most_sandboxes(config.python, config.server.concurrency, workers.per_node // workers.step)
            log.info("The Python tool has room for %d sandboxes at once.", self.sandboxes)

    def predict(self, puzzles: Sequence[Puzzle], detail: Detail) -> Answers:
        self.features.keys |= self._example_keys
        order = list(range(len(puzzles)))
        until = self.until
        if not self.config.is_served:
            lengths = [(puzzle.text_only or not self.features.key(puzzle), len(puzzle.question)) for puzzle in puzzles]
            order.sort(key=lengths.__getitem__)  # Like prompts share a batch.
            until = math.inf
        asker = _Asker(self, detail)
        for at, ballot in self.chat.each([puzzles[at] for at in order], asker.vote, Ballot.fault, until):
            prediction = ballot.prediction(asker.config.mode)
            if prediction.trace["failures"] and not ballot.tally:
                log.warning("Puzzle %s is unanswered: %s", prediction.id, prediction.trace["failures"][0])
            yield order[at], prediction

    def close(self) -> None:
        if self.config.starts_engine:
            self.chat.close()


class _Asker:
    """Takes a puzzle from its first request to its votes. Below full detail: one direct answer, with no caption."""

    def __init__(self, solver: Reasoner[Any], detail: Detail) -> None:
        config: ReasonerSettings = solver.config
        self._is_full = detail == Detail.CAPTION
        if solver.is_deeper_in_full and not self._is_full:
            config = replace(config, mode="direct", samples=1, tools=[])
            if config.thinking:
                config.thinking = False
        self.config = config
        self._solver = solver
        self._reasons = config.mode == "reason"
        self._sandboxes = Sandboxes(config.python, config.picture_size, solver.chat.cache, solver.sandboxes)
        messages = opening_messages(config)
        for example in solver.examples:
            worked = example.rationale if self._reasons else ""
            asked = solver.features.shown(config.prompt(example, "", bool(worked)), example, config.picture_size)
            messages += (asked, Message("assistant", reply_with(worked, right_reply(example))))
        self._opening = _opening_request(config, messages)

    async def vote(self, puzzle: Puzzle, ask: Ask) -> Ballot:
        features = self._solver.features
        [caption] = features.read_captions([puzzle if self._is_full else None])
        picture = features.shown("", puzzle, self.config.picture_size)  # One for all samples, prepared once.
        rotations = len(puzzle.options) if self.config.rotate and puzzle.can_rotate else 1
        # Greedy samples differ only in the options' order.
        most = min(self.config.samples, rotations) if self._opening.temperature == 0 else self.config.samples
        ballot = Ballot(puzzle, most, caption.trace if caption else {})

        async def take_sample(number: int) -> Sample:
            places = number % rotations
            shown = puzzle.rotated(places) if places else puzzle
            asked = replace(picture, text=self.config.prompt(shown, caption.text if caption else "", self._reasons))
            sample = await self._sample(ask, shown, asked, number)
            if sample.probabilities:
                unrotated = [*sample.probabilities[-places:], *sample.probabilities[:-places]]
                sample.probabilities = merge_repeats(unrotated, puzzle.options)
            return sample

        while needed := ballot.needed:
            taken = len(ballot.samples)
            for sample in await asyncio.gather(*map(take_sample, range(taken, taken + needed))):
                ballot.add(sample)
        return ballot

    async def _sample(self, ask: Ask, puzzle: Puzzle, asked: Message, number: int) -> Sample:
        """A reply that gives no answer is followed up once."""
        config = self.config
        request = replace(self._opening, messages=(*self._opening.messages, asked), labels=tuple(labels_of(puzzle)))
        if request.temperature != 0:
            request = replace(request, seed=1000 * self._solver.settings.seed + number)
        if puzzle.options and not (self._reasons or config.is_served):
            request = replace(request, max_tokens=0)  # In this process the labels' likelihoods need no reply.
        if config.tools:
            request, turns, calls = await converse(
                ask, request, self._sandboxes, puzzle.picture if asked.picture else None
            )
            sample = Sample(turns, calls=calls)
        else:
            sample = Sample([await ask(request)])
        reply = sample.turns[-1]
        self._read(sample, reply, puzzle, config.answer_pattern)
        is_cut_by_context = config.is_served and reply.cut and 0 < reply.completion_tokens < request.max_tokens
        room = reply.completion_tokens - FOLLOW_UP_TOKENS if is_cut_by_context else None
        has_no_room = config.server.context and len(sample.turns) == 1 and room is not None and room < 0
        if not (sample.probabilities or sample.answer or reply.failure or has_no_room):
            sample.follow_up = await ask(self._follow_up(without_calls(request), reply, puzzle, room))
            self._read(sample, sample.follow_up, puzzle, None)
        return sample

    def _read(self, sample: Sample, reply: Reply, puzzle: Puzzle, pattern: str | None) -> None:
        """Fills in the sample. What is written counts; the labels' likelihoods weigh it, or stand in for it."""
        text = "" if reply.cut else reply.text
        likelihoods = reply.probabilities
        cause = None
        if puzzle.options:
            choice = read_choice(text, puzzle, pattern)
            if not isinstance(choice, Unread):
                is_likeliest = likelihoods and likelihoods.index(max(likelihoods)) == choice
                certain = [float(index == choice) for index in range(len(puzzle.options))]
                sample.probabilities = likelihoods if is_likeliest else certain
            elif likelihoods and not self.config.is_served:  # A server's belong to the verdict that was just doubted.
                sample.probabilities = likelihoods
            else:
                cause = choice
        else:
            sample.answer, cause = read_open_answer(text, pattern)
        if cause and not (reply.cut or reply.failure):  # Those are counted as such.
            sample.unread.append(Unread.STILL_THINKING if reply.thoughts and not reply.text else cause)

    def _follow_up(self, request: Request, reply: Reply, puzzle: Puzzle, room: int | None) -> Request:
        """The end of the reply, and a few tokens with no thinking. `room` is what a full context leaves for them."""
        length = min(RECALLED_CHARACTERS, request.max_tokens)
        if room is not None:  # A character may be several tokens.
            length = min(length, max(1, room // 3))
        question = "Which option is your final choice?" if puzzle.options else "What is your final answer?"
        follow_up = replace(
            request,
            messages=(
                *request.messages,
                Message("assistant", reply.whole[-length:] or "..."),
                Message("user", f"{question} {instruction_for(puzzle, reasons=False)}"),
            ),
            max_tokens=min(SECOND_REPLY_TOKENS, max(16, request.max_tokens // 4)),
            options=replace(request.options, thinking=False, thinking_budget=None),
        )
        earlier = migrations.earlier_follow_up(request, reply, follow_up)
        return earlier if self._solver.chat.cache.find(earlier)[1] else follow_up


def _opening_request(config: ReasonerSettings, messages: tuple[Message, ...]) -> Request:
    """What all requests share. Sampling that is not set is left to a server, or read from a local model's config."""
    options = GenerationOptions.of(config)
    greedy = Request(messages, config.max_tokens, options=replace(options, top_k=None))
    temperature = config.temperature
    top_p = config.top_p
    top_k = config.top_k
    if config.mode == "direct" or temperature == 0:
        return greedy
    if not config.is_served and None in (temperature, top_p, top_k):
        own = _generation_config(config.model)
        if temperature is None:
            temperature = own.get("temperature", 1.0) if own.get("do_sample") else 0
        top_p = top_p or own.get("top_p", 1.0)
        top_k = own.get("top_k") if top_k is None else top_k
    if temperature == 0:
        return greedy
    return replace(greedy, temperature=temperature, top_p=top_p, options=replace(options, top_k=top_k or None))


def _generation_config(model: str) -> dict[str, Any]:
    """Only what the model's makers set. Some publish none."""
    from transformers import GenerationConfig

    try:
        return dict(hub.load(GenerationConfig, model).to_diff_dict())
    except InputError:
        return {}


def _to_keep(example: Puzzle) -> Puzzle:
    """With its whole text, since a puzzle folder needs a question. It is withheld again when it is read."""
    given = example.as_given
    picture = None if given.text_only and example.picture and not example.picture.exists() else example.picture
    return replace(example, context=given.context, question=given.question, picture=picture)
