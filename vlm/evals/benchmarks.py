"""What MMMU and MMMU-Pro consist of: splits, variants, and 30 subjects in six disciplines."""

import difflib
import re
from collections.abc import Iterable

from vlm.errors import ConfigError

TABLE = "table"  # stands in a benchmark's place for the user's own questions
BENCHMARKS = ("mmmu", "mmmu-pro", TABLE)
SPLIT_SIZES = {"mmmu": {"validation": 900, "dev": 150, "test": 10500}, "mmmu-pro": {"test": 1730}}
# MMMU-Pro's configs, each with its folder in the dataset.
VARIANTS = {"standard-10": "standard (10 options)", "standard-4": "standard (4 options)", "vision": "vision"}
DISCIPLINES = {
    "Art and Design": ("Art", "Art_Theory", "Design", "Music"),
    "Business": ("Accounting", "Economics", "Finance", "Manage", "Marketing"),
    "Science": ("Biology", "Chemistry", "Geography", "Math", "Physics"),
    "Health and Medicine": (
        *("Basic_Medical_Science", "Clinical_Medicine", "Diagnostics_and_Laboratory_Medicine"),
        *("Pharmacy", "Public_Health"),
    ),
    "Humanities and Social Science": ("History", "Literature", "Psychology", "Sociology"),
    "Tech and Engineering": (
        *("Agriculture", "Architecture_and_Engineering", "Computer_Science", "Electronics"),
        *("Energy_and_Power", "Materials", "Mechanical_Engineering"),
    ),
}
SUBJECTS = sorted(subject for subjects in DISCIPLINES.values() for subject in subjects)
OTHER = "Other"


def subject_of(question_id: str) -> str:
    """The subject in an id such as `validation_Art_Theory_3`. MMMU has no column for it."""
    match = re.fullmatch(r"[a-z]+_(.+)_\d+", question_id)
    return match[1] if match else OTHER


def discipline_of(subject: str) -> str:
    return next((name for name, subjects in DISCIPLINES.items() if subject in subjects), OTHER)


def parse_subjects(names: Iterable[str]) -> list[str]:
    """The subjects that these names of subjects or disciplines mean, whatever their case and separators."""
    known = {_normalize(name): members for name, members in DISCIPLINES.items()} | {
        _normalize(s): (s,) for s in SUBJECTS
    }
    chosen: set[str] = set()
    for name in (part.strip() for text in names for part in text.split(",") if part.strip()):
        if _normalize(name) not in known:
            close = difflib.get_close_matches(name.title(), SUBJECTS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"use any of {', '.join(SUBJECTS)}"
            raise ConfigError(f"unknown subject {name!r}; {hint}")
        chosen.update(known[_normalize(name)])
    if not chosen:
        raise ConfigError("--subjects names no subject")
    return sorted(chosen)


def _normalize(name: str) -> str:
    return re.sub(r"[\W_]", "", name.replace("&", "and")).lower()
