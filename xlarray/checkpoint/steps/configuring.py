"""Checking a config that the user supplies against weights that it was not saved with."""

from dataclasses import replace

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models.parameters import ModelParameters, look_alike, untied
from xlarray.checkpoint.models.roles import Model
from xlarray.checkpoint.naming import warn
from xlarray.checkpoint.quantized import Quantized
from xlarray.shape.arguments import brief


def fit_config(checkpoint: Checkpoint) -> Checkpoint:
    Model(checkpoint).warn_of_misfits()
    parameters = ModelParameters(checkpoint)
    keys = [*parameters.embeddings, parameters.head]
    if not (parameters.is_tied and len(keys) == 2 and parameters.head in checkpoint.tensors):
        return checkpoint
    pair = [checkpoint.tensors[key] for key in keys]
    if any(isinstance(tensor, Quantized) for tensor in pair) or look_alike(*pair):
        return checkpoint
    warn(
        f"the config ties the head to the embedding, but {brief(parameters.head)} has values of "
        f"its own, so the result's config does not"
    )
    return replace(checkpoint, new_config=untied(checkpoint.config))
