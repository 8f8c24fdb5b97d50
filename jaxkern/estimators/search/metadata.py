"""Which of the further arguments of a search's `fit` go to its estimator, scorer and splitter."""

import numbers
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.metrics import check_scoring
from sklearn.model_selection import GroupKFold
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)

from jaxkern.estimators.search.wrappers import innermost, is_differentiable
from jaxkern.inputs import as_weights


def is_routing() -> bool:
    return bool(get_config()["enable_metadata_routing"])


def router_of(search: Any) -> MetadataRouter:
    """As `GridSearchCV`'s, except that a number of folds asks for groups too."""
    has_splitter = not isinstance(search.cv, numbers.Integral | None)
    to_scorer = (
        MethodMapping().add(caller="fit", callee="score").add(caller="score", callee="score")
    )
    return (
        MetadataRouter(owner=search)
        .add(
            estimator=search.estimator,
            method_mapping=MethodMapping().add(caller="fit", callee="fit"),
        )
        .add(scorer=check_scoring(search.estimator, search.scoring), method_mapping=to_scorer)
        .add(
            splitter=search.cv if has_splitter else GroupKFold(),
            method_mapping=MethodMapping().add(caller="fit", callee="split"),
        )
    )


class Metadata(NamedTuple):
    """The keyword arguments of each consumer.

    Attributes:
        loss: The `sample_weight` of the held-out loss, if that need not be the fit's own.
    """

    fit: dict[str, Any]
    score: dict[str, Any]
    split: dict[str, Any]
    loss: dict[str, Any]

    @classmethod
    def of(cls, search: Any, scoring: Any, rows: int, params: dict[str, Any]) -> "Metadata":
        """Route `params`. The loss is weighted as `scoring`, the scorer that it stands in for."""
        if not is_routing():
            fit = {name: value for name, value in params.items() if name != "groups"}
            weight = params.get("sample_weight")
            score = {} if weight is None else {"sample_weight": as_weights(weight, rows, float)}
            return cls(fit, score, {"groups": params.get("groups")}, {})
        routed = process_routing(search, "fit", **params)
        inner = innermost(search.estimator)[1]
        if not is_differentiable(inner):
            return cls(routed.estimator.fit, routed.scorer.score, routed.splitter.split, {})
        scorer = inner if scoring is None else check_scoring(inner, scoring)
        alias = get_routing_for_object(scorer).score.requests.get("sample_weight")
        weight = params.get("sample_weight" if alias is True else alias)
        loss = {"sample_weight": as_weights(weight, rows, float)}
        return cls(routed.estimator.fit, routed.scorer.score, routed.splitter.split, loss)

    def on_rows(self, rows: np.ndarray, size: int) -> "Metadata":
        """With each argument that has a value for each of `size` rows cut to `rows`."""

        def cut(value: Any) -> Any:
            shape = (len(value),) if isinstance(value, list | tuple) else np.shape(value)
            return _safe_indexing(value, rows) if shape[:1] == (size,) else value

        return Metadata(*({name: cut(value) for name, value in part.items()} for part in self))
