"""Telling from a metric's name whether lower values are better."""

import re

_LOSSES = re.compile(r"(val|valid|train|test|eval|log|bce|mse|nll)?loss(es)?")
_ERRORS = {"error", "errors", "err", "mse", "mae", "rmse", "msle", "rmsle", "mape", "smape", "nll", "perplexity", "ppl"}
_ERRORS |= {"bce", "crossentropy", "brier", "deviance", "wer", "cer", "hausdorff", "hd"}
_GAINS = {"acc", "accuracy", "auc", "auroc", "f", "dice", "iou", "precision", "recall"}


def lower_is_better(metric: str) -> bool:
    """True for `val_loss`, `RMSE` and `errorRate`; false for `error_detection_f1` and scikit-learn's `neg_log_loss`."""
    words = _words(metric)
    negated = "neg" in words or "minus" in words or ("negative" in words and "false" not in words)
    if "likelihood" in words or "loglikelihood" in words:
        return negated
    if any(_LOSSES.fullmatch(word) for word in words):
        return not negated
    known = [word for word in words if word in _ERRORS or word in _GAINS]
    return bool(known) and known[-1] in _ERRORS and not negated


def _words(name: str) -> list[str]:
    """The runs of letters in `name`, in lower case. A capital after a small letter begins a new word."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", name).lower()
    return re.findall(r"[a-z]+", re.sub(r"cross[\W_]*entropy", "crossentropy", spaced))
