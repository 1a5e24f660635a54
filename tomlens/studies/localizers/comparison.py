"""`across_models`: do models that are better at theory of mind do better at pragmatics?

This part of `tomlens.localizers` checks each model's accuracies and gathers them into an
`AcrossModels` (`results/across_models.py`), which computes the statistics. Each test *set* belongs
to a *domain*: theory of mind (ToM), pragmatics or general language. ATOMS (Beaudoin et al., 2020)
is a list of seven categories of mental state, such as beliefs and desires, with which ToM sets are
tagged.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import xarray as xr

from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.results.record import new_record
from tomlens.studies.localizers.results.ablation_study import AblationStudy
from tomlens.studies.localizers.results.across_models import (
    MIN_MODELS,
    AcrossModels,
    AcrossModelsArguments,
    Score,
)
from tomlens.studies.localizers.results.contrasts import DOMAINS
from tomlens.studies.localizers.stimuli.atoms import CATEGORIES, TAGS

_NEEDED = ("model", "set", "domain", "accuracy", "items", "parameters")
_OPTIONAL = {"family": "", "instruct": False, "format": ""}


def across_models(
    results: Iterable[AblationStudy] | pd.DataFrame,
    *,
    atoms: Mapping[str, Iterable[str]] | None = None,
    seed: int = 0,
) -> AcrossModels:
    """Correlate ToM with pragmatics across models, and compare what predicts each.

    Args:
        results: A `study` of each of at least 5 models, which needs no masks. Or a frame with a row
            for each model and set, with the columns model, set, domain, accuracy, items and
            parameters, and optionally family, instruct and format.
        atoms: The ATOMS categories of your ToM sets, by the sets' names.
        seed: The seed of resampled intervals.

    Returns:
        The correlations, the comparison of predictors, and the ranking of ATOMS categories.

    Examples:
        >>> import pandas as pd
        >>> domains = "tom", "pragmatics", "language"
        >>> rows = [(n, d, d, 0.5 + n / 20) for n in range(6) for d in domains]
        >>> scores = pd.DataFrame(rows, columns=["model", "set", "domain", "accuracy"])
        >>> across = tomlens.localizers.across_models(scores.assign(items=100, parameters=1e9))
        >>> round(across.correlation.r.value, 2)
        1.0
    """
    check_count("seed", seed, minimum=0)
    listed: Any = results if isinstance(results, Iterable) else [results]
    studies = [] if isinstance(results, pd.DataFrame) else list(listed)
    if not all(isinstance(found, AblationStudy) for found in studies):
        raise TomlensError("Give results of localizers.study, one for each model, or a frame.")
    table: Any = pd.concat([found.intact_scores() for found in studies]) if studies else results
    table = _checked(table)
    tags = {n: [c] if isinstance(c, str) else list(c) for n, c in {**TAGS, **(atoms or {})}.items()}
    for category in (category for found in tags.values() for category in found):
        check_choice("ATOMS category", category, CATEGORIES)

    rows = [Score(**row) for row in table[list(Score._fields)].to_dict("records")]
    tagged = {name: tags[name] for name in table["set"].unique() if name in tags}
    record = new_record(rows, seed, AcrossModelsArguments(atoms=tagged))
    record |= {"model": f"{table['model'].nunique()} models", "engine": "none"}
    if len({found.record["stimuli_hash"] for found in studies}) > 1:
        record["notes"] = ["The studies differ in their items, and not only in their models."]
    data = xr.Dataset(
        {"accuracy": ("score", table["accuracy"].to_numpy(float))},
        {"group": ("score", table["model"].tolist())},
    )
    parts = {str(found.record["model"]): found for found in studies if found.ablated}
    return AcrossModels(data, rows, record, parts).issue_warnings()


def _checked(table: Any) -> pd.DataFrame:
    """Check a frame of scores, and fill in its optional columns."""
    if missing := [name for name in _NEEDED if name not in getattr(table, "columns", ())]:
        raise TomlensError(f"The results lack {', '.join(missing)}. Give studies, or such a frame.")
    table = table.assign(**{name: v for name, v in _OPTIONAL.items() if name not in table})
    for domain in table["domain"].unique():
        check_choice("domain", domain, DOMAINS)
    numbers = table[["accuracy", "items", "parameters"]].apply(pd.to_numeric, errors="coerce")
    rules = {
        "a model and a set": table[["model", "set"]].notna().all(axis=1),
        "one row only": ~table.duplicated(["model", "set"]),
        "an accuracy from 0 to 1": numbers["accuracy"].between(0, 1),
        "a count of items": numbers["items"].between(1, 1e15),
        "parameters as a count, not in billions": numbers["parameters"].between(1e4, 1e15),
        "True or False for instruct": table["instruct"].isin([True, False]),
        "one domain for all models": table.groupby("set")["domain"].transform("nunique") == 1,
    }
    for rule, holds in rules.items():
        if not holds.all():
            row = table[~holds.to_numpy()].iloc[0]
            raise TomlensError(f"The score of {row['model']!r} on {row['set']!r} needs {rule}.")
    if (count := table["model"].nunique()) < MIN_MODELS:
        raise TomlensError(f"There are {count} models. A correlation needs at least {MIN_MODELS}.")
    for model, rows in table.groupby("model"):
        if lacking := {*table["set"], *DOMAINS} - {*rows["set"], *rows["domain"]}:
            raise TomlensError(
                f"{model!r} has no score on {min(lacking)!r}. Score all models on the same sets."
            )
    return table.assign(**numbers).astype({"model": str, "set": str, "instruct": bool})
