"""The patch states, as users read them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import settings
from ..patches.record import Finding, State
from ..seams.features import samples_our_way

if TYPE_CHECKING:
    from ..seams.api import LlmArgs

#: What users call the work of these patches.
_FEATURES = {
    "mixed_widths": "mixed beam widths",
    "logits_processors": "logits processors",
    "guided_decoding": "constraints",
    "prompt_embeds": "embedding prompts",
}
_FURTHER_FEATURES = {
    "beam_sampler": "beam search as transformers does it",
    "penalties": "penalties and banned words",
    "request_fields": "the server's fields for all of these",
}
_HOW_KNOWN = {
    State.APPLIED: "Each engine checks these on itself when it starts.",
    State.NOT_NEEDED: "Engines start with no check of these: {}.",
    State.DISABLED: "Nothing checks these here, so run `verify`. The start-up check is off: {}.",
}


class Status(dict[str, Finding]):
    """Each patch's state and its reason, by the patch's name. Prints as a table."""

    def named(self, state: State) -> list[str]:
        return [name for name, finding in self.items() if finding.state is state]

    def summary(self) -> str:
        """All the states on one line."""
        return "; ".join(
            f"{state.value}: {', '.join(names)}" for state in State if (names := self.named(state))
        )

    def cause_of(self, name: str) -> str:
        """The patch whose own state has decided this one's."""
        return self.cause_of(self[name].follows) if self[name].follows else name

    def in_brief(self, llm_args: LlmArgs | None) -> str:
        """The features that this engine gets, and the patches that are off, if any."""
        # Only where the sampler's probes have passed do the arguments have the fields that this reads.
        is_aside = self["beam_sampler"].state.fault_is_gone and not (llm_args and samples_our_way(llm_args))
        if is_aside or settings.read().withdrawal:
            return "this engine samples as it does without the import"
        on = [words for name, words in _FEATURES.items() if self[name].state.fault_is_gone]
        off = Status({name: finding for name, finding in self.items() if not finding.state.fault_is_gone})
        return "; ".join(filter(None, [f"features: {', '.join(on) or 'none'}", off.summary()]))

    def features(self) -> str:
        """What works and what doesn't, in a user's words."""
        working, broken = [], []
        for name, words in (_FEATURES | _FURTHER_FEATURES).items():
            if self[name].state.fault_is_gone:
                working.append(words)
                continue
            name = self.cause_of(name)
            broken.append(f"{words}: {name} is {self[name].state.value} ({_in_short(self[name])})")
        check = self["self_check"]
        note = [_HOW_KNOWN[check.state].format(check.reason)] if working and check.state in _HOW_KNOWN else []
        sections = {"Works:": working, "Does not work:": broken}
        return "\n\n".join(["\n  ".join([title, *rows]) for title, rows in sections.items() if rows] + note)

    def without_seams(self) -> Status:
        return Status({name: Finding(each.state, _in_short(each)) for name, each in self.items()})

    def details(self) -> str:
        """A line for each missing seam, by patch."""
        lines = [f"{name}: {seam}" for name, finding in self.items() for seam in finding.missing]
        return "\n  ".join(["Missing seams:", *lines]) if lines else ""

    def __str__(self) -> str:
        rows = [("patch", "state", "reason")]
        rows += [(name, finding.state.value, finding.reason) for name, finding in self.items()]
        name_width, state_width = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(
            f"{name:{name_width}}  {state:{state_width}}  {reason}".rstrip() for name, state, reason in rows
        )


def _in_short(finding: Finding) -> str:
    lists_seams = finding.missing and finding.missing[0] in finding.reason
    return "this version lacks code that it needs; see --verbose" if lists_seams else finding.reason
