"""An extension of vLLM's worker that gives back the cache of its warm-up, so that a neighbour can take that room."""

import torch


class Extension:
    def empty_cache(self):
        torch.cuda.empty_cache()
