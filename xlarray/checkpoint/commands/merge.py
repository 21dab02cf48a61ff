"""`merge`. Ranks that record their cuts open as whole tensors; other tools' need rules."""

from collections.abc import Mapping

from xlarray.checkpoint.checkpoint import Origin, Plan
from xlarray.checkpoint.formats import open_components, open_or_list, with_config, with_ways
from xlarray.checkpoint.joined import Joined
from xlarray.checkpoint.models.rules import Rule, Rules, as_rules, axis_of
from xlarray.checkpoint.output.publishing import publish
from xlarray.checkpoint.output.targets import Target, as_max_size
from xlarray.checkpoint.progress import Progress
from xlarray.checkpoint.schemes.recognition import recognise
from xlarray.checkpoint.steps.cutting import assign, cuttable, for_weights, recorded_rules
from xlarray.checkpoint.steps.fitting import fitted
from xlarray.checkpoint.steps.globs import Globs, listed
from xlarray.checkpoint.steps.joining import Choice, Ranks, join_by_rules
from xlarray.checkpoint.steps.selection import Selection, select
from xlarray.checkpoint.steps.unwrapping import as_model
from xlarray.checkpoint.storage import locate
from xlarray.errors import InvalidValueError
from xlarray.naming import naming, naming_tensor
from xlarray.paths import PathLike
from xlarray.shape.arguments import brief, integer


def merge(
    source: PathLike,
    target: PathLike,
    *,
    rules: Rules = (),
    ways: int | None = None,
    only: Globs = (),
    exclude: Globs = (),
    rename: Mapping[str, str] | None = None,
    max_size: int | str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    auto: bool = False,
    config: PathLike | None = None,
    overwrite: bool = False,
    by_names: bool = False,
) -> Plan:
    """Join the ranks in a folder, and return what happened to each tensor.

    Args:
        source: the folder of ranks.
        target: the file or folder to write.
        rules: how another tool's files were cut, as for `split`.
        ways: how many ranks there are, if neither their files nor a config shows that.
        only: globs of the tensors to take.
        exclude: globs of the tensors to leave out.
        rename: maps globs to new names, in which each `*` is what that `*` of the glob matched.
        max_size: makes the result a folder of files of at most this size, such as "5GB".
        dry_run: return the plan, and write nothing.
        progress: called with the bytes done and their total, from any thread but one at a time.
        auto: take further rules from the model's family.
        config: a model's folder, which supplies the config and the tokenizer.
        overwrite: replace the target if it exists, unless it is read or a part of a model.
        by_names: take the tensors as they are, without checking them against the config.

    What `split` wrote needs no rules. The order of another tool's files is that of the numbers in
    their names.

    >>> xl.save("a.safetensors", {"w": np.ones((4, 2), np.float32)})
    >>> _ = xl.checkpoint.split("a.safetensors", "ranks", ways=2, rules={"w": 0})
    >>> _ = xl.checkpoint.merge("ranks", "b.safetensors")
    >>> xl.checkpoint.diff("a.safetensors", "b.safetensors")
    []
    """
    location, given, only, exclude = locate(source), as_rules(rules), listed(only), listed(exclude)
    ways = None if ways is None else integer(ways, "the number of ways", 1)
    origin, used = open_or_list(location), list[Rule]()
    if isinstance(origin, list):
        ranks = Ranks(location, origin, ways, config)
        origin, used = join_by_rules(ranks, given, auto, Choice(only, exclude, rename))
    else:
        origin = with_ways(with_config(origin, config), ways)
        origin.refuse_pipeline("merged")
        with naming(location):
            _check_agreement(origin, given)
    checkpoint = recognise(origin)
    output = Target(target, origin, as_max_size(max_size), overwrite)
    with naming(location):
        checkpoint = select(checkpoint, Selection.of(checkpoint.source_keys, only, exclude, rename))
        # What `split` wrote comes back as it was, whatever that is.
        is_changed = not origin.is_split or bool(only or exclude or rename)
        if config is not None or (is_changed and output.is_folder):
            checkpoint = as_model(checkpoint)
        checkpoint = fitted(
            checkpoint, is_changed=is_changed, has_config=output.is_folder, by_names=by_names
        )
    joined = {o.key: o.tensor for o in checkpoint.all_outputs() if isinstance(o.tensor, Joined)}
    actions = {key: words for key, tensor in joined.items() if (words := _describe(tensor))}

    components = open_components(origin) if output.is_folder else []
    publish([output.plan([checkpoint, *map(recognise, components)])], dry_run, progress)
    steps = checkpoint.changed({}, actions).plan()
    return Plan(steps, rules=used if auto else ())


def _check_agreement(origin: Origin, rules: list[Rule]) -> None:
    """Refuse rules that contradict the cuts which the files record, as a likely mistake."""
    if rules and not origin.ways:
        raise InvalidValueError("there are rules to join ranks by, but this is not several ranks")
    if origin.rules is None or not rules:
        return
    checkpoint = recognise(origin)
    recorded, tensors = recorded_rules(checkpoint), cuttable(checkpoint)
    for key, rule in for_weights(checkpoint, assign(checkpoint, rules)).items():
        dimensions, own = tensors[key].dimensions, recorded.get(key)
        with naming_tensor(key):
            if not own or axis_of(own, dimensions) != axis_of(rule, dimensions):
                raise InvalidValueError(
                    f"the files record that it was not cut by {brief(str(rule))}; "
                    f"they need no rules"
                )


def _describe(tensor: Joined) -> str:
    if not tensor.is_replicated:
        return f"join {len({part.file for part in tensor.parts})} shards"
    return f"take one of {len(tensor.parts)} equal replicas" if len(tensor.parts) > 1 else ""
