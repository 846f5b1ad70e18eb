"""The key and value models, with all that turns puzzles into their inputs. Training and answering share it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from smart_solver.models.connector import Inputs
from smart_solver.models.instructblip import FusedInstructBlip
from smart_solver.models.parts import load_parts
from smart_solver.models.ranking import Packed, pack
from smart_solver.perception.percepts import Percepts
from smart_solver.prefetch import chunks
from smart_solver.prompts import Example, Ids, Prompter
from smart_solver.puzzle import Expert, Puzzle
from smart_solver.runs import Run
from smart_solver.solvers.vit_tokens import VitTokens

Sam = tuple[Tensor, Tensor] | tuple[None, None]
NO_SAM = (None, None)


class Experts:
    """Untrained until `load` is called."""

    def __init__(self, percepts: Percepts, names: Sequence[Expert]) -> None:
        self.percepts, self.settings, self.device = percepts, percepts.settings, percepts.machine.device
        solver = self.settings.solver
        torch.manual_seed(self.settings.seed)
        parts = load_parts(solver, percepts.machine.dtype)
        self.model = FusedInstructBlip(parts, names, solver.lora, percepts.sam_width).to(self.device)
        self.prompter = Prompter(parts.t5_tokenizer, parts.qformer_tokenizer, solver.prompt_tokens)
        self.vit_tokens = VitTokens(self.model, percepts)

    def load(self, run: Run, name: Expert) -> None:
        self.model.load_trained(name, run.load_weights(name))

    def examples(self, puzzles: Sequence[Puzzle], name: Expert) -> list[Example]:
        captions = [caption.text if caption else "" for caption in self.percepts.read_captions(puzzles)]
        return self.prompter.answering(puzzles, captions, name)

    def inputs(self, examples: Sequence[Example], vit_tokens: Tensor, sam: Sam) -> Inputs:
        sam_tokens, sam_mask = (None if tensor is None else tensor.to(self.device) for tensor in sam)
        question = self._pad([example.question for example in examples])
        prompt = self._pad([example.prompt for example in examples])
        return Inputs(vit_tokens, sam_tokens, sam_mask, *question, *prompt)

    def pack(self, answers: Sequence[Sequence[Ids]]) -> Packed:
        packed = pack(answers)
        return Packed(packed.tokens.to(self.device), packed.owners.to(self.device), packed.most)

    def _pad(self, rows: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1).to(self.device)
        return ids.clamp(min=0), (ids >= 0).long()


def by_length(examples: Sequence[Example], batch_size: int) -> list[Sequence[int]]:
    """The examples' positions, in batches of prompts of like length."""
    return chunks(sorted(range(len(examples)), key=lambda position: len(examples[position].prompt)), batch_size)
