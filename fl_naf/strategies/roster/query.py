"""Ask nodes who they are, without making the run wait for the answers."""

from collections.abc import Iterable
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fl_naf import wire
from fl_naf.flower_private import ErrorCode

_BATCH = 256


@dataclass(frozen=True)
class Answer:
    """What a node said of itself. A stock ClientApp says nothing."""

    ours: bool = False
    legacy: bool = False
    unit: str | None = None
    units: tuple[str, ...] | None = None


class NodeQuery:
    """The nodes' answers, by node id."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.answers: dict[int, Answer] = {}
        self.unanswered: dict[str, int] = {}  # Node ids, by the id of the question.

    def update(self, online: Iterable[int]) -> bool:
        """Ask the nodes not yet asked, and collect answers. Return whether any came."""
        asked = set(self.unanswered.values())
        new = [node for node in online if node not in self.answers and node not in asked]
        self._ask([Message(RecordDict(), node, wire.WHO) for node in new])
        known, waiting = len(self.answers), list(self.unanswered)
        for start in range(0, len(waiting), _BATCH):
            for reply in self._grid.pull_messages(waiting[start : start + _BATCH]):
                node = self.unanswered.pop(reply.metadata.reply_to_message_id, None)
                if node is not None:
                    self._read(node, reply)
        return len(self.answers) > known

    def _ask(self, questions: list[Message]) -> None:
        for start in range(0, len(questions), _BATCH):
            batch = questions[start : start + _BATCH]
            self._grid.push_messages(batch)
            self.unanswered |= {q.metadata.message_id: q.metadata.dst_node_id for q in batch}

    def _read(self, node: int, reply: Message) -> None:
        legacy = reply.metadata.message_type == "get_properties"
        if reply.has_content():
            self.answers[node] = _answer(reply.content, legacy)
        elif not legacy and "Invalid message type" in str(reply.error.reason):  # A NumPyClient.
            content = RecordDict({"getpropertiesins.config": ConfigRecord()})
            self._ask([Message(content, node, "get_properties")])
        elif reply.error.code != ErrorCode.NODE_UNAVAILABLE:
            self.answers[node] = Answer(legacy=legacy)


def _answer(content: RecordDict, legacy: bool) -> Answer:
    records = content.config_records
    if (report := records.get(wire.REPORT)) is None:
        unit = next((record["unit"] for record in records.values() if "unit" in record), None)
        return Answer(legacy=legacy, unit=None if unit is None else str(unit))
    unit, units = report.get(wire.UNIT), report.get(wire.UNITS)
    return Answer(
        ours=True,
        unit=None if unit is None else str(unit),
        units=tuple(map(str, units)) if isinstance(units, list) else None,
    )
