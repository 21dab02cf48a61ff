"""`split`: cut a checkpoint into a file for each rank."""

from collections.abc import Mapping
from pathlib import Path

from xlarray.checkpoint.checkpoint import Checkpoint, Plan
from xlarray.checkpoint.formats import open_components, open_origin, with_config
from xlarray.checkpoint.formats.folders.ranks import MAX_WAYS, RECORD, Cut, RankRecord, rank_name
from xlarray.checkpoint.measures.hashes import fingerprint
from xlarray.checkpoint.models import attention
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.parallelism import summarised
from xlarray.checkpoint.models.rules import Rules, as_rules
from xlarray.checkpoint.output.folder import Folder
from xlarray.checkpoint.output.publishing import publish
from xlarray.checkpoint.output.results import named_outputs
from xlarray.checkpoint.output.writer import Draft
from xlarray.checkpoint.progress import Progress
from xlarray.checkpoint.schemes.declarations import declare
from xlarray.checkpoint.schemes.recognition import recognise
from xlarray.checkpoint.steps import cutting
from xlarray.checkpoint.steps.fitting import fitted
from xlarray.checkpoint.steps.globs import Globs
from xlarray.checkpoint.steps.selection import Selection, select
from xlarray.checkpoint.steps.unwrapping import as_model
from xlarray.errors import InvalidValueError
from xlarray.naming import naming, warn
from xlarray.paths import PathLike, as_path
from xlarray.shape.arguments import brief, integer

_SHOWN_RANKS = 16


def split(
    source: PathLike,
    target: PathLike,
    *,
    ways: int,
    rules: Rules = (),
    only: Globs = (),
    exclude: Globs = (),
    rename: Mapping[str, str] | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    auto: bool = False,
    config: PathLike | None = None,
    overwrite: bool = False,
    by_names: bool = False,
) -> Plan:
    """Make a folder with a file for each of `ways` ranks, and return what happened to each tensor.

    Args:
        source: a checkpoint in any format that xlarray reads, at a path or a URL.
        target: the folder to write.
        ways: the number of ranks.
        rules: `Rule` objects, their texts, or a mapping of globs to axes.
        only: globs of the tensors to take.
        exclude: globs of the tensors to leave out.
        rename: maps globs to new names, in which each `*` is what that `*` of the glob matched.
        dry_run: return the plan, and write nothing.
        progress: called with the bytes done and their total, from any thread but one at a time.
        auto: take further rules from the model's family. The result has them as `rules`.
        config: a model's folder, which supplies the config and the tokenizer.
        overwrite: replace the folder if it holds an earlier result, and nothing else.
        by_names: take the tensors as they are, without checking them against the config.

    The first rule that matches a tensor cuts it. Without one, it is cut as its model's family needs
    with `auto`, or as it was if the source is a split folder. Otherwise every rank gets all of it.

    >>> xl.save("a.safetensors", {"w": np.ones((4, 2), np.float32)})
    >>> _ = xl.checkpoint.split("a.safetensors", "ranks", ways=2, rules={"w": 0})
    >>> xl.load("ranks/rank-00000-of-00002.safetensors")["w"].dimensions
    (2, 2)
    """
    if (ways := integer(ways, "the number of ways", 1)) > MAX_WAYS:
        raise InvalidValueError(f"a split has at most {MAX_WAYS:,} ways; got {ways:,}")
    given, origin = as_rules(rules), with_config(open_origin(source), config)
    origin.refuse_pipeline("split")
    checkpoint = recognise(origin)
    with naming(origin.location):
        assigned = cutting.assign(checkpoint, given)
        checkpoint = select(checkpoint, Selection.of(checkpoint.source_keys, only, exclude, rename))
        checkpoint = checkpoint if config is None else as_model(checkpoint)
        checkpoint = fitted(checkpoint, is_changed=False, has_config=True, by_names=by_names)
        fresh = cutting.for_weights(checkpoint, assigned)
        if auto:
            others = cutting.automatic_rules(checkpoint, ways, fresh)
        else:
            others = cutting.recorded_rules(checkpoint)
        cuts = cutting.cut(checkpoint, others | fresh, ways)
    if ways > 1:
        fused = attention.unsegmented(Model(checkpoint), fresh, cutting.cuttable(checkpoint))
        first_names = {rule: name for name, rule in reversed(fused.items())}
        for rule, name in first_names.items():
            warn(
                f"{brief(name)} is named like a fused weight, but {brief(str(rule))} treats it as "
                f"one matrix; if each rank holds a share of each part, give their sizes as "
                f"segments=A+B+C"
            )
        if not cuts:
            advice = "--axis" if auto else "--auto or --axis"
            warn(f"no tensor has a rule, so every rank gets the whole model; give {advice}")

    components = open_components(origin)
    folder = Folder(as_path(target), [origin, *components], overwrite)
    declared = declare(checkpoint, in_config=True)
    drafts = _drafts(checkpoint, declared.metadata, cuts, ways, folder.path)
    folder.add_files(checkpoint, drafts, declared, folder.other_files(origin))
    for component in components:
        folder.add_model(recognise(component), max_size=None)
    publish([folder.checked()], dry_run, progress)
    actions = {output.key: _describe(cuts.get(output.key)) for output in checkpoint.all_outputs()}
    steps = checkpoint.changed({}, actions).plan()
    return Plan(steps, rules=summarised(others | fresh, checkpoint.tensors) if auto else ())


def _drafts(
    checkpoint: Checkpoint,
    metadata: dict[str, str],
    cuts: Mapping[str, list[Cut]],
    ways: int,
    folder: Path,
) -> list[Draft]:
    outputs = [output for own in named_outputs([checkpoint]).values() for output in own]
    tensors = {output.name: output.tensor for output in outputs}
    mark, drafts = fingerprint(tensors), []
    for rank in range(ways):
        held = {output.name: cuts[output.key][rank] for output in outputs if output.key in cuts}
        record = RankRecord(rank, ways, mark, held, checkpoint.origin.stem).to_text()
        path = folder / rank_name(rank, ways)
        drafts.append(Draft.plan(path, tensors, metadata | {RECORD: record}, held))
    return drafts


def _describe(cuts: list[Cut] | None) -> str:
    if not cuts:
        return "replicate"
    shown = [str(list(cut.shard_dimensions)).replace(" ", "") for cut in cuts]
    if len(set(shown)) == 1:
        return f"cut into {len(shown)} x {shown[0]}"
    rest = " ..." if len(shown) > _SHOWN_RANKS else ""
    return f"cut into {' '.join(shown[:_SHOWN_RANKS])}{rest}"
