"""Reads a trainer's state as checkpoint libraries give it back."""

import jax

from halfstep._arrays.jax import PyTree
from halfstep.core import formats
from halfstep.diagnosis.plan import Plan
from halfstep.step import records
from halfstep.step.healing import HEALED_STEPS, Healer

# A library that restores into a template may drop an entry that the template lacks, and say
# nothing. It keeps the version, so that is what tells of a plan.
_VERSION_WITHOUT_A_PLAN = 2


def written(parts: formats.Stored, has_plan: bool) -> dict[str, PyTree]:
    """The parts, with their version."""
    stored = formats.JAX_TRAINER.write(parts)
    return stored if has_plan else stored | {"version": _VERSION_WITHOUT_A_PLAN}


def record_in(state_dict: formats.Stored) -> formats.Stored | None:
    """The record of repairs, if there is one.

    Raises:
        ValueError: If it is damaged, or was saved with a plan and has been left out.
    """
    content = formats.JAX_TRAINER.read(state_dict)
    if content.get("healing") is not None:
        record = records.from_bytes(content["healing"])
        _check(record)
        return record
    if state_dict["version"] > _VERSION_WITHOUT_A_PLAN:
        raise ValueError(
            "This checkpoint was saved with repairs, but their entry, `healing`, was not restored. "
            "Without them float16 would fail again. Restore it with no template, as in "
            "`trainer.load_state_dict(checkpointer.restore(path))`, or make the trainer with "
            "heal=True. A CheckpointManager needs `args=ocp.args.StandardRestore()` for that."
        )
    return None


def _check(record: formats.Stored) -> None:
    """Try the record on a healer of no trainer, so that a damaged one changes nothing."""
    counts = [record.get(name) for name in ("pieces", HEALED_STEPS, "unplanned")]
    content = formats.HEALING.read(record)  # A later release's is refused as that.
    unknown = set(content) - set(Healer().state_dict(Plan()))
    if unknown or not all(type(count) is int and count >= 0 for count in counts):
        raise ValueError("The checkpoint's record of repairs is damaged.")
    Healer().load_state_dict(record, Plan(), lambda plan: None)


def in_containers_of(like: PyTree, part: PyTree) -> PyTree:
    """The part in the classes of `like`. With no template, it was restored as dicts and lists.

    If their leaves have different paths, the part is returned as it is.
    """
    leaves = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(part)}
    names = [_name(path) for path, _ in jax.tree.leaves_with_path(like)]
    if sorted(names) != sorted(leaves):
        return part
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[name] for name in names])


def _name(path: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
