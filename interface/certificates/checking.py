"""Checks a certificate file against a model."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

from ...certificates.claims import check_claim
from ...certificates.files import hash_model, read_certificate
from ...certificates.refutation import check_refutation
from ...certificates.validation import InvalidProofError, parse_list, require
from ...errors import InputError
from ...importers.files import load
from ...reductions.results import Check, Status
from ...runtime.clock import Deadline
from ...solvers.contract import Proof
from .properties import PROPERTY_CLAIMS, PropertyStatement
from .row_queries import RowStatement

_MALFORMED = (
    KeyError,
    TypeError,
    ValueError,
    AttributeError,
    IndexError,
    OverflowError,
    RecursionError,
)


def check_certificate(path: str | os.PathLike[str], model: Any) -> Check:
    """Return `holds` if the file proves its `claim` about `model`, else `fails` with the cause.

    `model` is anything that `Explainer` takes. An unreadable file raises `InputError`.
    """
    timer, document, space, is_valid = Deadline(), read_certificate(path), None, False
    is_property = document.get("query") == "verify"
    if isinstance(model, str | os.PathLike) and not (is_property and os.path.isfile(model)):
        model = load(model)
    try:
        if is_property:
            _check_property(document, model)
            digest = hashlib.sha256(document["property"].encode()).hexdigest()
            note = f"the SHA-256 of the property is {digest}"
        else:
            statement = RowStatement.from_document(document, model)
            space = statement.instance.classifier.space
            claim, text = statement.build_claim(document["answer"])
            _check_summary(document, text, hash_model(statement.core))
            check_claim(claim, document["proof"])
            note = statement.describe_row()
        is_valid = True
    except InvalidProofError as error:
        note = str(error)
    except InputError as error:
        note = f"the statement does not fit the model: {error}"
    except _MALFORMED as error:
        note = f"a field is missing or malformed: {error!r:.200}"
    # A proved claim stays whole, since its last options can restrict it.
    text = document["claim"] if is_valid else f"{document.get('claim')!s:.10000}"
    text, note = (part.encode(errors="backslashreplace").decode() for part in (text, note))
    return Check(
        status=Status.HOLDS if is_valid else Status.FAILS,
        claim=text,
        negation=f"the certificate does not prove that {text}",
        note=f"{note[:1].upper()}{note[1:]}.",
        solver="checker",
        seconds=timer.elapsed,
        proof=Proof.EXACT,
        space=space if is_valid else None,
    )


def _check_summary(document: Mapping[str, Any], text: str, model_hash: str) -> None:
    require(document["model_sha256"] == model_hash, "it is about another model or domain")
    require(document["claim"] == text, f"its statement is another claim: {text}")


def _check_property(document: Mapping[str, Any], model: Any) -> None:
    statement = PropertyStatement(document["property"], model, Deadline())
    status, proof = document["answer"]["status"], document["proof"]
    _check_summary(document, PROPERTY_CLAIMS[status], hash_model(statement.core))
    if status == "fails":
        statement.check_witness(proof["witness"])
        return
    problems = list(statement.iterate_problems())
    refutations = parse_list(proof["refutations"], "refutations", len(problems))
    for problem, steps in zip(problems, refutations, strict=True):
        check_refutation(problem, steps)
