"""Training the value model of `text-subset` for an epoch, beside a plain transformers loop. Loading is not timed."""

import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.stock_solver import examples_of, labels_of
from benchmarks.timing import Rival, now, race
from smart_solver import pipeline
from smart_solver.data.experiments import withheld
from smart_solver.features.store import FeatureStore
from smart_solver.presets import load_settings
from smart_solver.puzzle import Puzzle
from smart_solver.runs import Run
from smart_solver.runtime import hub
from smart_solver.runtime.machine import choose_machine
from smart_solver.runtime.prefetch import chunks
from smart_solver.solvers.routed.experts import Expert
from smart_solver.solvers.routed.solver import RoutedSolver
from smart_solver.solvers.t5.ranking import pad
from smart_solver.training.fit import fit


def main(
    data: Annotated[Path, typer.Argument(help="SMART-101. It needs no pictures.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Settings, as key=value.")] = None,
    puzzles: int = 768,
    repeats: int = 1,
) -> None:
    """Both rivals have the same prompts, trained tensors, batch size and schedule, and write the answer in words."""
    transformers.logging.disable_progress_bar()
    settings = load_settings("text-subset", ["solver.head=text", "train.epochs=1", *(overrides or ())])
    roots = set(map(str, settings.data.roots or ()))
    subset = [puzzle for puzzle in pipeline.read_puzzles(data) if puzzle.root in roots]
    train = withheld(random.Random(0).sample(subset, puzzles), settings.data.show)
    machine = choose_machine(settings)
    with tempfile.TemporaryDirectory() as scratch:
        solver = RoutedSolver(Run(scratch), settings, machine, FeatureStore(settings, machine))
        expert = solver.build()["value"]
        race(
            f"Training on text, in batches of {settings.train.batch_size}",
            Rival("Stock transformers", puzzles, partial(_stock, expert, train)),
            Rival("smart-solver", puzzles, partial(_ours, expert, train)),
            repeats=repeats,
        )


def _ours(expert: Expert, train: list[Puzzle]) -> float:
    """Up to the last step, because the baseline saves nothing."""
    steps = [now()]
    clock = LambdaCallback(on_train_batch_end=lambda *_: steps.append(now()))
    with tempfile.TemporaryDirectory() as scratch:
        fit(expert, train, [], Run(scratch), expert.settings, expert.machine, [clock])
    return steps[-1] - steps[0]


def _stock(expert: Expert, train: list[Puzzle]) -> float:
    """With the fused AdamW, which transformers' own Trainer takes."""
    plan, machine = expert.settings.train, expert.machine
    model = hub.load(transformers.T5ForConditionalGeneration, expert.t5.name_or_path).to(machine.device)
    for name, tensor in model.named_parameters("t5"):
        tensor.requires_grad_(name in expert.trained)
    model.train(plan.dropout)
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    batches = chunks(train, plan.batch_size)
    optimizer = torch.optim.AdamW(trained, plan.rate, weight_decay=plan.weight_decay, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, int(plan.warmup * len(batches)), len(batches))
    began = now()
    for batch in batches:
        examples = examples_of(expert, batch)
        ids, mask = pad([example.prompt for example in examples], machine.device)
        labels = labels_of(expert, [example.answers[example.target] for example in examples])
        with machine.autocast():
            loss = model(input_ids=ids, attention_mask=mask, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return now() - began


if __name__ == "__main__":
    typer.run(main)
