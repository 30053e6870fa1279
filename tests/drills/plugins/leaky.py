"""A faulty extension of vLLM's worker, for the drill of a leak."""

import torch

_kept = []


class Extension:
    def leak(self, size):
        _kept.append(torch.empty(int(size), dtype=torch.uint8, device="cuda"))
