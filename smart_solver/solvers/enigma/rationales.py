"""Rationales for training puzzles that have none: a chat model explains the known answer."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
import transformers

from smart_solver.chat.chat import Chat
from smart_solver.chat.conversation import Ask, GenerationOptions, Reply, Request, opening_messages
from smart_solver.chat.prompts import prompt_for
from smart_solver.errors import InputError
from smart_solver.features.filling import Entries, fill_together
from smart_solver.puzzle import LETTERS, Puzzle
from smart_solver.runtime import hub
from smart_solver.runtime.cache import Store, digest
from smart_solver.runtime.files import write_atomically
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.memory import AdaptiveBatchSize, free_memory
from smart_solver.runtime.progress import progress_bar
from smart_solver.solvers.base import Solver
from smart_solver.solvers.enigma.settings import WRITTEN_RATIONALES, EnigmaSettings

log = logging.getLogger(__name__)

INSTRUCTION = "The right answer is: {answer}\nExplain briefly, from what you see, why that is right."
JUDGED_AT_ONCE = 8


def with_rationales(train: Sequence[Puzzle], solver: Solver[EnigmaSettings]) -> Sequence[Puzzle]:
    """The captioning model writes those that are lacking, and they are listed in the run."""
    lacking = {(p.source, p.id): p for p in train if not p.rationale}
    if not lacking:
        return train
    written = _write(list(lacking.values()), solver)
    supported = judge_support(written, solver.config.entailment_model, solver.settings.cache.dir, solver.machine)
    log.info("The support rate of the %d model-written rationales is %.1f%%.", len(written), 100 * fmean(supported))
    captions = solver.settings.captions
    writer = captions.model if captions.server.url else hub.pin(captions.model)
    records = (
        {"source": p.source, "id": p.id, "written_by": writer, "rationale": p.rationale, "supported": is_supported}
        for p, is_supported in zip(written, supported, strict=True)
    )
    if solver.machine.ranks.is_lead:
        write_atomically(solver.run.folder / WRITTEN_RATIONALES, "".join(json.dumps(each) + "\n" for each in records))
    by_id = dict(zip(lacking, written, strict=True))
    return [by_id.get((puzzle.source, puzzle.id), puzzle) for puzzle in train]


def judge_support(puzzles: Sequence[Puzzle], name: str, cache_dir: str, machine: Machine) -> list[bool]:
    """Whether an entailment model finds that question and rationale entail the answer."""
    store = Store(cache_dir, "entailment", {"model": hub.fingerprint(name, cache_dir), "precision": machine.precision})
    claims = [(f"{p.question} {p.rationale}", f"The answer is {p.answer_text}.") for p in puzzles]
    keys = [digest(ascii(claim).encode()) for claim in claims]
    fill_together(machine.ranks, store, dict(zip(keys, claims, strict=True)), "Support", partial(_judge, name, machine))
    free_memory()
    return [stored == b"1" for stored in store.read(keys)]


def _write(puzzles: Sequence[Puzzle], solver: Solver[EnigmaSettings]) -> list[Puzzle]:
    """Each with its rationale, which is empty where the request failed."""
    captions = solver.settings.captions
    ranks = solver.machine.ranks.sharing(captions)
    own = ranks.shard(puzzles)
    chat = Chat(captions, solver.settings, solver.machine)

    async def explain(puzzle: Puzzle, ask: Ask) -> Reply:
        asked = solver.features.shown(_prompt(puzzle), puzzle, captions.picture_size)
        messages = *opening_messages(captions), asked
        request = Request(messages, solver.config.rationale_tokens, options=GenerationOptions.of(captions))
        return await (chat.prose(ask, request) if captions.is_served else ask(request))

    texts = [""] * len(own)
    with closing(chat), progress_bar("Rationales", len(own), "puzzles") as bar:
        for at, reply in chat.each(own, explain, lambda reply: reply.failure):
            if reply.failure:
                log.warning("Puzzle %s has no rationale: %s", own[at].id, reply.failure)
            texts[at] = reply.text
            bar.update()
    return [replace(p, rationale=text) for p, text in zip(puzzles, ranks.all_gather_shards(texts), strict=True)]


def _prompt(puzzle: Puzzle) -> str:
    """Options that are only letters say nothing, and are left out."""
    question = f"{puzzle.context}\n{puzzle.question}".strip()
    shown = replace(puzzle, context="", question=question, options=() if puzzle.has_label_options else puzzle.options)
    return prompt_for(shown, LETTERS, INSTRUCTION.format(answer=puzzle.answer_text))


@torch.inference_mode()
def _judge(name: str, machine: Machine, claims: Mapping[bytes, tuple[str, str]]) -> Entries:
    tokenizer = hub.load(transformers.AutoTokenizer, name)
    model = hub.load_weights(transformers.AutoModelForSequenceClassification, name, dtype=machine.dtype)
    model.to(machine.device)
    entails = [index for index, label in model.config.id2label.items() if label.lower() == "entailment"]
    if not entails:
        raise InputError(f"solver.entailment_model={name}: none of its labels is `entailment`")

    def judge(keys: Sequence[bytes]) -> Entries:
        pairs = [claims[key] for key in keys]
        inputs = tokenizer(pairs, padding=True, truncation=True, split_special_tokens=True, return_tensors="pt")
        labels = model(**inputs.to(machine.device)).logits.argmax(1).tolist()
        yield {key: b"1" if label in entails else b"0" for key, label in zip(keys, labels, strict=True)}

    yield from AdaptiveBatchSize(JUDGED_AT_ONCE, "choose a smaller solver.entailment_model").map(judge, list(claims))
