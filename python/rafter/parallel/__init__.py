"""Expert parallelism on a torch.distributed group."""

from rafter.parallel._experts import ExpertParallel

__all__ = ["ExpertParallel"]
