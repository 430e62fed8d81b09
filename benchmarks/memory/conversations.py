"""Conversations with questions, in the form that docs/memory.md describes."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

_UNANSWERABLE = 5


class Question(NamedTuple):
    text: str
    evidence: set[int]


class Conversation(NamedTuple):
    """`turns` are params of `x-memory/store`. A question's evidence is positions among them."""

    turns: list[dict[str, Any]]
    questions: list[Question]


def load(path: Path) -> list[Conversation]:
    conversations = []
    for written in json.loads(path.read_text(encoding="utf-8-sig")):
        dated = [(session["date"], turn) for session in written["sessions"] for turn in session["turns"]]
        positions = {turn["id"]: position for position, (_, turn) in enumerate(dated)}
        turns = [
            {
                "content": " ".join(filter(None, [turn["text"], turn.get("image_caption")])),
                "author": turn["speaker"],
                "created_at": date,
                "channel_id": "chat",
            }
            for date, turn in dated
        ]
        questions = [
            Question(question["question"], {positions[turn] for turn in question["evidence"]})
            for question in written["questions"]
            if question.get("category") != _UNANSWERABLE
        ]
        conversations.append(Conversation(turns, questions))
    return conversations


def recall(conversations: Sequence[Conversation], answers: Sequence[Sequence[int]], k: int) -> float:
    """The mean share of a question's evidence among its first `k` answers, in percent."""
    questions = [question for conversation in conversations for question in conversation.questions]
    shares = [len(q.evidence & set(found[:k])) / len(q.evidence) for q, found in zip(questions, answers, strict=True)]
    return 100 * mean(shares)
