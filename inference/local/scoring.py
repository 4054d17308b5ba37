"""Log probabilities, from the model's own logits: before any penalty, bias, mask or temperature."""

import numpy as np
import torch
from torch import Tensor

from inference.kernels.transfers import upload
from inference.scheduler.scheduler import Span
from inference.scheduler.sequence import Sequence
from inference.text.vocabulary import Vocabulary

LEAST = -9999.0  # JSON has no infinity


class Scoring:
    """A step's logits have a row for each span that samples, then one for each prompt position that is scored."""

    def __init__(self, plan: list[Span], logits: Tensor) -> None:
        """Before sampling, which changes the logits."""
        sampling = [span.sequence for span in plan if span.samples]
        self._drawing = {row: s for row, s in enumerate(sampling) if s.params.top_logprobs is not None}
        self._prompted = [(span.sequence, span.sequence.tokens[at + 1]) for span in plan for at in span.scored]
        if rows := [*range(len(sampling), len(sampling) + len(self._prompted)), *self._drawing]:
            self._logprobs = (
                logits[upload(np.array(rows), logits.device)].log_softmax(dim=1).nan_to_num_(LEAST, 0, LEAST)
            )

    def hand_out(self, drawn: Tensor, vocabulary: Vocabulary) -> None:
        """It waits for the device, if any sequence wants scores."""
        if not self._prompted and not self._drawing:
            return
        tokens = drawn.tolist()
        scored = self._prompted + [(sequence, tokens[row]) for row, sequence in self._drawing.items()]
        chosen = torch.tensor([[token] for _, token in scored], device=self._logprobs.device)
        most = max(sequence.params.top_logprobs or 0 for sequence, _ in scored)
        best = self._logprobs.topk(min(most, self._logprobs.shape[1]), dim=1)
        found = self._logprobs.gather(1, chosen)[:, 0].tolist(), best.indices.tolist(), best.values.tolist()
        for (sequence, token), logprob, rivals, theirs in zip(scored, *found, strict=True):
            _start_echo(sequence, vocabulary)
            top = list(zip(map(vocabulary.spell, rivals), theirs, strict=True))[: sequence.params.top_logprobs]
            sequence.scores.append((vocabulary.spell(token), logprob, top))


def _start_echo(sequence: Sequence, vocabulary: Vocabulary) -> None:
    """Nothing predicts a prompt's first token."""
    if sequence.params.echoes and not sequence.pieces and not sequence.scores:
        sequence.scores.append((vocabulary.spell(sequence.tokens[0]), None, []))
