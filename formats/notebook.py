"""Answers kept under their questions, so that a run that is repeated does only what is new."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from formats.checksums import digest
from formats.journal import Journal


class Notebook:
    """Questions and answers are what JSON can hold. Without a path, nothing outlasts the process.

    heading: all that the answers depend on besides their questions.
    """

    def __init__(self, path: Path | None = None, heading: Any = None) -> None:
        self.journal = Journal(path, heading) if path else None
        self.answers: dict[str, Any] = dict(self.journal.kept) if self.journal else {}

    def get(self, question: Any) -> Any:
        return self.answers.get(digest(question))

    def put(self, question: Any, answer: Any) -> None:
        self.answers[digest(question)] = answer
        if self.journal:
            self.journal.add([digest(question), answer])

    def ask(self, question: Any, work: Callable[[], Any]) -> Any:
        if self.get(question) is None:
            self.put(question, work())
        return self.get(question)
