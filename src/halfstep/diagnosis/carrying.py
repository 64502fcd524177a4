"""A plan on its way through a file: what the user is told on saving, and on loading."""

import warnings

from halfstep._text import listed
from halfstep.diagnosis import placing
from halfstep.diagnosis.placing import ROOT, Structure
from halfstep.diagnosis.plan import Plan, Treatment

_LONGEST_LINE = 600


def how_to_apply_again(plan: Plan, name: str = "model", owner: str | None = None) -> str:
    """The end of a sentence, with a line that gives the plan to a model that is called `name`.

    `owner` names what has the plan now, if that is another object.
    """
    if plan.treatments == {ROOT: Treatment.RESCALED}:
        return f"call `{name} = halfstep.full_range({name})` after loading"
    argument = repr(list(plan.layers))
    if plan.rescaled_layers:
        argument = f"halfstep.Plan({argument}, rescaled_layers={list(plan.rescaled_layers)!r})"
    if len(argument) <= _LONGEST_LINE:
        return f"call `{name} = halfstep.repair({name}, {argument})` after loading"
    return how_to_apply_from_a_file(name, owner)


def how_to_apply_from_a_file(name: str = "model", owner: str | None = None) -> str:
    """As `how_to_apply_again`, for a plan that its layers' names would not describe in a line."""
    return (
        'save the plan too, with `pathlib.Path("plan.json").write_text('
        f"halfstep.plan_of({owner or name}).to_json())`, and call "
        f'`{name} = halfstep.repair({name}, "plan.json")` after loading'
    )


def tell_of_saving(kind: str, advice: str) -> None:
    """Warn that a file of a repaired model, whose class is `kind`, will not load repaired."""
    warnings.warn(
        f"halfstep has repaired this {kind}, and its weights do not hold the repair. {advice}",
        RuntimeWarning,
        stacklevel=1,
    )


def where_it_fits(plan: Plan, structure: Structure, must_fit: bool = False) -> Plan:
    """A plan that came with the weights, which may have been loaded into a part of their model.

    It warns of the layers that have no place, and leaves them out.

    Raises:
        ValueError: If it `must_fit`, and none has a place.
    """
    located, missing = placed(plan, structure)
    if must_fit and missing and not located.layers:
        return plan.located_in(structure)
    if missing:
        warnings.warn(
            f"The plan that came with these weights names {listed(missing)}, which this model "
            "lacks. Its other layers are repaired. Run halfstep.diagnose to see if that is enough.",
            RuntimeWarning,
            stacklevel=1,
        )
    return located


def placed(plan: Plan, structure: Structure) -> tuple[Plan, list[str]]:
    """The part of the plan that has a place in that structure, and the layers that have none."""
    places = dict(
        zip(plan.layers, placing.places(plan.layers, plan.structure, structure), strict=True)
    )
    if plan.treatments == {ROOT: Treatment.RESCALED} or places.get(ROOT, ROOT) is None:
        places[ROOT] = ROOT  # All of a model means all of it, whatever head it now has.
    found = {path: place for path, place in places.items() if place is not None}
    treatments = plan.treatments
    kept = Plan.of({path: treatments[path] for path in found})
    missing = [path for path in plan.layers if path not in found]
    return kept.renamed(tuple(found.values()), structure), missing
