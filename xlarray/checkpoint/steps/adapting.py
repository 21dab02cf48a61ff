"""Merging a LoRA adapter into a checkpoint's weights. Sums stay in f32 until the last step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from xlarray.checkpoint.arrays import look_alike
from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.formats.adapters import Adapter, Update
from xlarray.checkpoint.formats.folders.filenames import ADAPTER_CONFIG
from xlarray.checkpoint.models.config import untied, with_vocabulary
from xlarray.checkpoint.models.conventions import is_classifier
from xlarray.checkpoint.models.parameters import ModelParameters
from xlarray.checkpoint.models.stacks import Stack, in_declared_order
from xlarray.checkpoint.models.tokenizers import has_vocabulary
from xlarray.checkpoint.quantized import listed_shape
from xlarray.checkpoint.schemes.recognition import quantized_weights
from xlarray.checkpoint.steps import updating
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node, plain_shape
from xlarray.graph.rewrites import reshaped, sliced
from xlarray.naming import listing, naming, warn
from xlarray.shape.arguments import brief, printable
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

_SAVE_EMBEDDINGS = "peft saves it with save_embedding_layers=True"


def merge_adapter(
    checkpoint: Checkpoint, adapter: Adapter, dequantizes: bool, is_inside: bool = False
) -> Checkpoint:
    """Merge an adapter into a checkpoint.

    With `dequantizes`, a GGUF may still have its blocks. `is_inside` says that the adapter was
    saved in this checkpoint, with the model that it ran on.
    """
    if (quantized_weights(checkpoint) or checkpoint.quantization is not None) and not dequantizes:
        raise InvalidValueError(
            "an adapter is added to plain weights, and these are quantised; add --dequantize"
        )
    if checkpoint.has_gguf_names:
        from xlarray.checkpoint.steps.translating import changed_as_model

        return changed_as_model(checkpoint, lambda model: merge_adapter(model, adapter, False))
    merging = _Merging(checkpoint, adapter)
    with naming(adapter.origin.location):
        if not adapter.origin.tensors:
            raise InvalidValueError("this adapter has no tensors")
        merging.put_bases(adapter.bases)
        for name, tensor in adapter.saved.items():
            merging.put(name, tensor, is_shared=False)
        merging.put_tokens(adapter.tokens)
        for module, updates in adapter.updates.items():
            merging.add_to_module(module, updates)
        biases = [name for name in adapter.bases if name.endswith("bias")]
        if (whole := [*adapter.saved, *adapter.tokens, *biases]) and adapter.strength != 1:
            warn(f"a strength scales only LoRA's updates, and {listing(whole)} count in full")
        return merging.result(is_inside and has_vocabulary(adapter.origin.own_folder))


def _shares(update: Update, count: int) -> list[Update]:
    """Divide an update's outputs into equal shares."""
    if count == 1:
        return [update]

    def share(tensor: Node, index: int) -> Node:
        outputs = update.b.dimensions[0]
        start, stop = index * outputs // count, (index + 1) * outputs // count
        rows = reshaped(tensor, (outputs, tensor.size // max(outputs, 1)))
        return sliced(rows, Box((start, 0), (stop - start, rows.dimensions[1])))

    lengths = update.magnitude
    return [
        update._replace(b=share(update.b, index), magnitude=lengths and share(lengths, index))
        for index in range(count)
    ]


class _Merging:
    def __init__(self, checkpoint: Checkpoint, adapter: Adapter) -> None:
        self._checkpoint, self._adapter, self._settings = checkpoint, adapter, adapter.settings
        self._parameters = parameters = ModelParameters(checkpoint)
        self._tensors, self._actions = dict(checkpoint.tensors), dict[str, str]()
        # The adapter was trained with a head and an embedding that it could change one by one.
        self._tied = [*parameters.embeddings, parameters.head] if parameters.is_tied else []
        self._alone: set[str] = set()  # the keys that were changed apart from any that is tied
        if len(self._tied) == 2:
            embedding = self._tensors[self._tied[0]]
            head = self._tensors.setdefault(parameters.head, embedding)
            # Whatever the config says, transformers does not tie a head that has other values.
            if head is not embedding and not look_alike(embedding, head):
                self._tied = []
        self._before = dict(self._tensors)

    def put_bases(self, bases: Mapping[str, Node]) -> None:
        """Take the adapter's copies of base weights. Tied ones stay shared unless they differ."""
        tied = [tensor for name, tensor in bases.items() if self._key(name) in self._tied]
        is_shared = len(tied) < 2 or look_alike(tied[0], tied[1])
        for name, tensor in bases.items():
            self.put(name, tensor, is_shared)

    def put(self, name: str, tensor: Node, is_shared: bool) -> None:
        key, dimensions = self._key(name), tensor.dimensions
        if key in self._parameters.by_token and dimensions[1:] == self._size(key)[1:]:
            dimensions = self._size(key)  # tokens may have been added, or spare rows dropped
        self._check_fit(brief(name), key, dimensions, tensor.element_type)
        self._check_first(name, key, is_shared)
        for own in self._sharing(key, is_shared):
            self._set(own, tensor, "replace by the adapter's", is_shared)

    def put_tokens(self, tokens: Mapping[str, Node]) -> None:
        """Set trained tokens' rows. As in peft, a tied head shares them unless it has its own."""
        modules = {self._key(f"{module}.weight"): module for module in tokens}
        indices = {
            key: self._settings.tokens(module, key in self._parameters.embeddings)
            for key, module in modules.items()
        }
        embedding, head = self._tied if len(self._tied) == 2 else ("", "")
        is_shared = embedding in modules and indices.get(head) in (None, indices[embedding])
        for key, module in modules.items():
            if key == head and is_shared:
                continue
            rows, own = tokens[module], indices[key]
            self._check_first(module, key, is_shared)
            if own is None or rows.dimensions != (len(own), *self._size(key)[1:]):
                raise InvalidValueError(
                    f"its new rows for {brief(module)} are {rows.shape}, which does not fit "
                    f"trainable_token_indices and the model's {listed_shape(self._tensors[key])}"
                )
            keys = self._sharing(key, is_shared)
            tables = {id(self._tensors[one]): self._tensors[one] for one in keys}
            new = {at: self._with_rows(module, table, own, rows) for at, table in tables.items()}
            for one in keys:
                self._set(one, new[id(self._tensors[one])], "take new rows", is_shared)

    def _with_rows(self, module: str, table: Node, indices: Sequence[int], rows: Node) -> Node:
        count = table.dimensions[0]
        added = sorted(index for index in indices if index >= count)
        if added and added[-1] != count + len(added) - 1:
            raise InvalidValueError(
                f"it was trained with more than the model's {count:,} tokens, and lacks rows of "
                f"{brief(module)} for some of them; {_SAVE_EMBEDDINGS}"
            )
        return updating.with_rows(table, indices, rows)

    def add_to_module(self, module: str, updates: Sequence[Update]) -> None:
        parameters = self._parameters
        stacks = {
            name: parameters.stack_of(module, name)
            for name in self._settings.targeted_parameters(module)
        }
        names = [name for name in stacks if stacks[name] or parameters.key_of(f"{module}.{name}")]
        if not names and len(updates) == 1:
            parts = parameters.parts_of(module)
            for part, share in zip(parts, _shares(updates[0], len(parts)), strict=True):
                self._add(module, f"{part}.weight", share)
            return
        with naming(brief(module)):
            if len(names) != len(updates):
                raise InvalidValueError(
                    f"it has {len(updates)} updates, but the model has {len(names)} of its "
                    f"target_parameters there; is it for another model?"
                )
            if any(update.bias or update.magnitude for update in updates):
                raise InvalidValueError("peft has neither DoRA nor lora_bias for target_parameters")
            by_name = dict(zip(in_declared_order(names), updates, strict=True))
        experts = {name: (stack, by_name[name]) for name in names if (stack := stacks[name])}
        for name in by_name.keys() - experts.keys():
            self._add(f"{module}.{name}", f"{module}.{name}", by_name[name], is_direct=True)
        if experts:
            self._add_to_experts(module, experts)

    def _add(self, target: str, name: str, update: Update, is_direct: bool = False) -> None:
        """Add an update. `target` is the adapted module or, with `is_direct`, the parameter."""
        key = self._key(name)
        rank, *inputs = update.a.dimensions
        outputs = update.b.dimensions[0]
        scaling = self._scaling(target, rank)
        is_transposed = not is_direct and (
            update.is_embedding or self._has_inputs_first(key, (outputs, *inputs))
        )
        wanted = (*inputs, outputs) if is_transposed else (outputs, *inputs)
        self._check_fit(f"update of {brief(target)}", key, wanted, update.a.element_type)
        b = reshaped(update.b, (outputs, rank))
        lengths = update.magnitude and reshaped(update.magnitude, (outputs,))
        weight = self._tensors[key]
        merged = updating.updated_weight(weight, update.a, b, lengths, is_transposed, scaling)
        self._set(key, merged, f"add an update of rank {rank}")
        if update.bias:
            key = self._key(f"{target}.bias")
            self._check_fit(f"bias of {brief(target)}", key, (outputs,), update.bias.element_type)
            merged = updating.updated_bias(self._tensors[key], update.bias, scaling)
            self._set(key, merged, "add the adapter's")

    def _add_to_experts(self, module: str, experts: Mapping[str, tuple[Stack, Update]]) -> None:
        """Add updates to experts. All have one orientation, which any non-square one shows."""
        ways = {True, False}  # the values of `takes_inputs` that fit all updates so far
        for name, (stack, update) in experts.items():
            a, b = update.a.dimensions, update.b.dimensions
            sizes = {True: (stack.outputs, stack.inputs), False: (stack.inputs, stack.outputs)}
            ways = {way for way in ways if sizes[way] == (b[0], *a[1:])}
            if not (ways and stack.experts) or a[0] % stack.experts:
                raise InvalidValueError(
                    f"its factors for {brief(f'{module}.{name}')} are {update.a.shape} and "
                    f"{update.b.shape}, but the model has {stack.experts} experts of "
                    f"{stack.outputs} outputs and {stack.inputs} inputs; is it for another model?"
                )
        usual = self._parameters.first_factor_takes_inputs(self._settings.release)
        takes_inputs = ways.pop() if len(ways) == 1 else usual
        if takes_inputs is None:
            raise InvalidValueError(
                f"the experts of {brief(module)} are square, so only a known family and the "
                f"peft_version in {ADAPTER_CONFIG} tell which way round their updates lie"
            )
        for name, (stack, update) in experts.items():
            rank = update.a.dimensions[0] // stack.experts
            scaling = self._scaling(f"{module}.{name}", rank)
            for key, merged in updating.updated_experts(
                self._tensors, stack, update.a, update.b, takes_inputs, scaling
            ).items():
                self._check_fit(
                    f"update of {brief(module)}", key, self._size(key), PrimitiveType.F32
                )
                self._set(key, merged, f"add an update of rank {rank}")

    def result(self, has_own_tokens: bool) -> Checkpoint:
        """Return the merged checkpoint.

        With `has_own_tokens`, the config takes its number of tokens from the embedding, even if
        none was added.
        """
        checkpoint, tensors, actions = self._checkpoint, self._tensors, self._actions
        stored = {key: key if key in checkpoint.tensors else self._tied[0] for key in tensors}
        changed = {
            key: one for key, one in tensors.items() if one is not checkpoint.tensors.get(key)
        }
        if len(self._tied) == 2:
            embedding, head = self._tied
            if not self._stays_tied():
                checkpoint = self._untied(embedding, head)
            elif head not in checkpoint.tensors:
                del changed[head]
            elif not self._alone.isdisjoint(self._tied):
                changed[head] = changed[embedding]
        if size := self._new_vocabulary(has_own_tokens):
            config = with_vocabulary(checkpoint.config, size)
            checkpoint = replace(checkpoint, new_config=config, has_all_tensors=False)
        types = {key: self._checkpoint.type_of(stored[key]) for key in changed}
        types = {key: kind for key, kind in types.items() if changed[key].element_type is not kind}
        checkpoint = checkpoint.changed(changed, {k: actions[k] for k in changed if k in actions})
        # The last adapter's tokenizer counts, but that which goes with new embeddings stays last.
        adapters = [*checkpoint.adapters]
        is_after_tokens = not checkpoint.adapted.isdisjoint(self._parameters.embeddings)
        position = len(adapters) - 1 if is_after_tokens else len(adapters)
        adapters.insert(position, self._adapter.origin)
        return replace(
            checkpoint,
            types={**checkpoint.types, **types},
            adapted=checkpoint.adapted | actions.keys(),
            adapters=tuple(adapters),
        )

    def _new_vocabulary(self, has_own_tokens: bool) -> int | None:
        """Return the new number of tokens for the config, or None if that stays as it is."""
        keys = sorted(self._parameters.by_token & self._tensors.keys())
        old = {key: self._before[key].dimensions[:1] for key in keys}
        resized = next((key for key in keys if self._size(key)[:1] != old[key]), None)
        if resized is None:
            embeddings = self._parameters.embeddings
            return self._size(embeddings[0])[0] if has_own_tokens and len(embeddings) == 1 else None
        size = self._size(resized)[0]
        for key in keys:
            if old[key] == old[resized] and self._size(key)[0] != size:
                raise InvalidValueError(
                    f"it gives {brief(resized)} {size:,} tokens, but has no such rows for "
                    f"{brief(key)}; {_SAVE_EMBEDDINGS}"
                )
        return size

    def _stays_tied(self) -> bool:
        if self._alone.isdisjoint(self._tied):
            return True
        are_changed = all(key in self._actions for key in self._tied)
        embedding, head = (self._tensors[key] for key in self._tied)
        return self._settings.keeps_tying and are_changed and look_alike(embedding, head)

    def _untied(self, embedding: str, head: str) -> Checkpoint:
        checkpoint = self._checkpoint
        advice = "" if checkpoint.config else "; any config for it needs tie_word_embeddings=false"
        warn(
            f"the adapter gives {brief(embedding)} and the head that was tied to it values of "
            f"their own, so the result has both{advice}"
        )
        sources = {head: checkpoint.sources_of(embedding)} if head not in checkpoint.tensors else {}
        return replace(
            checkpoint,
            new_config=untied(checkpoint.config),
            sources={**checkpoint.sources, **sources},
            has_all_tensors=False,  # so that an index drops its count of parameters
        )

    def _key(self, name: str) -> str:
        key = self._parameters.key_of(name)
        if key in self._tied and len(self._tied) > 2:
            raise InvalidValueError(
                f"it changes {brief(name)}, and it is not known which of {listing(self._tied)} are "
                f"tied to that"
            )
        if key is None and is_classifier(name):
            raise InvalidValueError(
                f"it has a classifier's head, {brief(name)}, which the model lacks; load the base "
                f"with the class and labels that it was trained with, save that, and merge into it"
            )
        if key is None or key not in self._tensors:
            example = self._checkpoint.name_of(next(iter(self._checkpoint.tensors), ""))
            raise InvalidValueError(
                f"the model has no tensor for its {brief(name)}; the model's are named like "
                f"{brief(example)}"
            )
        return key

    def _has_inputs_first(self, key: str, dimensions: tuple[int, ...]) -> bool:
        """Tell whether a weight is stored with its inputs first.

        The model decides if it knows, since peft overrides its own setting module by module.
        """
        if (known := self._parameters.has_inputs_first(key)) is not None:
            return known
        stored = self._tensors[key].dimensions
        return self._settings.has_inputs_first and len(stored) == 2 and stored == dimensions[::-1]

    def _check_fit(
        self, subject: str, key: str, dimensions: tuple[int, ...], element_type: PrimitiveType
    ) -> None:
        tensor = self._tensors[key]
        is_alike = tensor.element_type.is_floating == element_type.is_floating
        if tensor.dimensions != dimensions or not is_alike:
            raise InvalidValueError(
                f"its {subject} is {plain_shape(element_type, dimensions)}, but the model's "
                f"{brief(key)} is {listed_shape(tensor)}; is it for another model?"
            )

    def _check_first(self, name: str, key: str, is_shared: bool) -> None:
        if not self._checkpoint.adapted.isdisjoint(self._sharing(key, is_shared)):
            raise InvalidValueError(
                f"its {brief(name)} would undo what an earlier adapter did to that; an adapter "
                f"that replaces a tensor must be the first to change it"
            )

    def _sharing(self, key: str, is_shared: bool) -> list[str]:
        return self._tied if is_shared and key in self._tied else [key]

    def _set(self, key: str, tensor: Node, action: str, is_shared: bool = False) -> None:
        self._tensors[key], self._actions[key] = tensor, action
        if not is_shared:
            self._alone.add(key)

    def _size(self, key: str) -> tuple[int, ...]:
        return self._tensors[key].dimensions

    def _scaling(self, target: str, rank: int) -> updating.Scaling:
        subject = printable(f"{self._adapter.origin.location}: {brief(target)}")
        return updating.Scaling(self._settings.scale(target, rank), self._adapter.strength, subject)
