"""Recipes, the training loop, evaluation, checkpoints and data parallelism."""

from tinygrad_gpt.training.evaluation import Evaluation, evaluate
from tinygrad_gpt.training.loop.callbacks import Progress
from tinygrad_gpt.training.recipe import Recipe
from tinygrad_gpt.training.streams import batches
from tinygrad_gpt.training.trainer import Run, train

__all__ = ["Evaluation", "Progress", "Recipe", "Run", "batches", "evaluate", "train"]
